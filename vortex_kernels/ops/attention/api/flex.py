"""The public functions for attention variants."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from vortex_kernels import torch_private, tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.limits import MAX_TOKENS
from vortex_kernels.ops.attention.call.options import KernelName, Request, check_switches
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.call.variant import with_variant
from vortex_kernels.ops.attention.operators import adapter
from vortex_kernels.ops.attention.planning.block_lists import block_lists, joined
from vortex_kernels.ops.attention.planning.forward import plan_for
from vortex_kernels.ops.attention.variants import cuda, program
from vortex_kernels.ops.attention.variants.functions import MaskMod, ScoreMod, program_of

if TYPE_CHECKING:  # That module is slow to import.
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

_WHOLE_BLOCK = 2**30  # torch's mark for a BlockMask that fits any lengths.


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: None = None,
    *,
    return_aux: AuxRequest | None = None,
    precision: Literal["exact", "int8"] = "exact",
    kernel: KernelName = None,
) -> Any:
    """torch's `flex_attention` on our kernels, with no need for `torch.compile`.

    Args:
        query: `[B, H, Sq, D]` in bf16, fp16 or fp32.
        key: `[B, Hkv, Sk, D]`. Its batch may be 1.
        value: `[B, Hkv, Sk, Dv]`.
        score_mod: `score_mod(score, batch, head, query_index, key_index)` gives the new score.
        block_mask: From `create_block_mask`, ours or torch's.
        scale: Defaults to `D ** -0.5`. The score function gets scaled scores.
        enable_gqa: Lets `Hkv` be a divisor of `H`.
        return_lse: Also return the natural log of each row's denominator, float32 `[B, H, Sq]`.
        kernel_options: Those are for torch's own kernels, so any is refused.
        return_aux: torch's newer way to ask for the LSE.
        precision: "int8" is faster on long sequences, off by a few percent, and has no gradient.
        kernel: "portable" runs the kernel of other GPUs on Hopper too.

    Returns:
        `[B, H, Sq, Dv]`, or that with the LSE or an `AuxOutput`. A row that sees no key is zero.

    Raises:
        UnsupportedInput: For a bad argument, or with the line of a function that we cannot use.
    """
    _check_options(enable_gqa, return_lse, kernel_options, return_aux, precision)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise UnsupportedInput(f"{name} is a {type(tensor).__name__}; accepted: a tensor")
        checks.check_axes(name, tensor, "batch", "heads", "tokens", "dim")
    if torch_private.is_any_autocast_on():
        query, key, value = checks.autocast(query), checks.autocast(key), checks.autocast(value)
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise UnsupportedInput(
            f"query has {query.shape[1]} heads and key {key.shape[1]}; that needs enable_gqa=True"
        )
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    lists, block_size = _lists_of(block_mask, query.shape[2], key.shape[2])
    text, tensors = program_of(
        score_mod, block_mask.mask_mod if lists and block_mask else None, query
    )
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    request = Request(scale=scale, precision=precision, return_lse=with_lse, kernel=kernel)
    call = Call(
        Tensors(query, key, value, variant=tuple(tensors + lists) or None), request, BATCHED
    )
    if tracing.is_traced():
        out, lse = adapter.record(call, program=text, block_size=block_size)
    else:
        learned = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
        out, lse = plan_for(with_variant(call, text, block_size, learned)).run(call.tensors)
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput

        return out, AuxOutput(lse=lse if with_lse else None)
    return (out, lse) if return_lse else out


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """torch's `create_block_mask`, with the same result. A kernel builds it, with no S x S memory.

    Args:
        mask_mod: `mask_mod(batch, head, query_index, key_index)` is True where a key is seen.
        B: The batch, or None if the mask is the same for all of it.
        H: The query heads, or None likewise.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: Defaults to the current GPU, or the CPU where there is none.
        BLOCK_SIZE: The queries and the keys of a block. Multiples of 128 are the fastest, then 64.
        _compile: Has no effect, as this is always compiled.
        separate_full_blocks: False lists the full blocks among the partial ones, which is slower.
        compute_dq_write_order: Adds the order of dQ's sums that torch's deterministic FLASH back
            end needs, by torch's own code. Our kernels do not read it.
        dq_kv_order: Whether that order starts from the last keys.
    """
    from torch.nn.attention import flex_attention as torchs

    check_switches(separate_full_blocks=separate_full_blocks, dq_kv_order=dq_kv_order)
    if compute_dq_write_order and not hasattr(torchs, "_compute_dq_write_order_from_block_mask"):
        raise UnsupportedInput("compute_dq_write_order is True, but this torch has no such order")
    block_size = list(BLOCK_SIZE) if isinstance(BLOCK_SIZE, (tuple, list)) else [BLOCK_SIZE] * 2
    sizes = {
        "B": 1 if B is None else B,
        "H": 1 if H is None else H,
        "Q_LEN": Q_LEN,
        "KV_LEN": KV_LEN,
    }
    for name, size in (*sizes.items(), *[("BLOCK_SIZE", each) for each in block_size]):
        if not isinstance(size, (numbers.Integral, torch.SymInt)) or not 0 < size <= MAX_TOKENS:
            raise UnsupportedInput(f"{name} is {size!r}; accepted: an int from 1 to 2^29 - 1")
    if len(block_size) != 2 or not callable(mask_mod):
        raise UnsupportedInput(
            "accepted: a function as mask_mod, and one or two ints as BLOCK_SIZE"
        )
    if device is None:
        device = "cuda" if target.has_gpu() else "cpu"
    scores = torch.empty((), dtype=torch.bool, device=device).expand(*sizes.values())
    text, tensors = program_of(None, mask_mod, scores)
    block_size = [int(size) for size in block_size]
    lists: list[Any] = block_lists(scores, tensors, text, block_size)
    if not separate_full_blocks:
        lists = [*joined(*lists[:4]), None, None, *joined(*lists[4:]), None, None]
    mask: Any = torchs.BlockMask((Q_LEN, KV_LEN), *lists, tuple(block_size), mask_mod)  # type: ignore[arg-type, call-arg]
    if compute_dq_write_order:
        orders = torchs._compute_dq_write_order_from_block_mask(mask, dq_kv_order=dq_kv_order)
        (mask.dq_write_order, mask.dq_write_order_full), mask.dq_kv_order_spt = orders, dq_kv_order
    return mask


def flex_source(score_mod: ScoreMod | None = None, mask_mod: MaskMod | None = None) -> str:
    """Returns the CUDA that these functions become, with the derivatives. It needs no GPU."""
    traced = program.parse(program_of(score_mod, mask_mod, torch.empty(0))[0])
    return cuda.header(traced, None, tuple(range(len(traced.tensors))))


def _check_options(
    enable_gqa: Any, return_lse: Any, kernel_options: Any, return_aux: Any, precision: Any
) -> None:
    check_switches(enable_gqa=enable_gqa, return_lse=return_lse)
    if kernel_options:
        raise UnsupportedInput("kernel_options are for torch's own kernels; accepted: None")
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise UnsupportedInput("return_aux is accepted for the LSE alone, and without return_lse")
    if precision not in ("exact", "int8"):
        raise UnsupportedInput(f"precision is {precision!r}; accepted: 'exact' or 'int8'")


def _lists_of(block_mask: Any, queries: int, keys: int) -> tuple[list[Tensor], list[int]]:
    """Returns a BlockMask's lists and block size. With no scores there is nothing to hide."""
    if block_mask is not None and not hasattr(block_mask, "kv_num_blocks"):
        raise UnsupportedInput(
            f"block_mask is a {type(block_mask).__name__}; accepted: a BlockMask, or None"
        )
    if block_mask is None or queries == 0 or keys == 0:
        return [], []
    block_size, lengths = list(block_mask.BLOCK_SIZE), block_mask.seq_lengths
    if (lengths[0] != queries or lengths[1] != keys) and block_size != [_WHOLE_BLOCK] * 2:
        raise UnsupportedInput(
            f"block_mask is for {lengths[0]} queries and {lengths[1]} keys, "
            f"but there are {queries} and {keys}"
        )
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    if missing := 4 - block_mask.kv_indices.dim():
        lists = [x[(None,) * missing] for x in lists]
    return lists, block_size
