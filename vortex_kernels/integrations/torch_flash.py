"""Our kernels as torch's flash back end, after `activate_flash_attention_impl("vortex")`.

That replaces the CUDA kernels of the operators that SDPA's flash back end and `varlen_attn` call.
So their arguments, layouts and strides are torch's: a batch is `[B, S, H, D]`, `is_causal` is
aligned bottom-right, and a packed LSE is `[H, tokens]`.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations import passes
from vortex_kernels.integrations.adapting import window_of
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import (
    BATCHED,
    WIDEST_ON_CHIP,
    Call,
    Packed,
    Request,
    Result,
    Tensors,
)
from vortex_kernels.ops.buffers import laid_out

# The random states of our calls with dropout, for as long as a backward pass may come for them.
_our_states: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_backward_libraries: list[torch.library.Library] = []


def register() -> None:
    register_flash_attention_impl("vortex", register_fn=Activation)


class Activation:
    """Ours stand in for torch's kernels on that kind of device, until `remove` is called."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        from torch.nn.attention import varlen  # It takes seconds.

        self._library: torch.library.Library | None = torch.library.Library("aten", "IMPL")
        _backward_libraries[:] = [torch.library.Library("aten", "IMPL")]
        on_gpu = dispatch_key == "CUDA"  # torch has a kernel for no other device.
        torchs = (
            torch.library.get_kernel(f"aten::{torch_private.FLASH_BACKWARD}", "CUDA")
            if on_gpu
            else None
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _FORWARD_KERNELS.items():
                if hasattr(torch.ops.aten, name):  # torch 2.11 lacks the one that takes `out`.
                    self._library.impl(name, kernel, dispatch_key)
            either = functools.partial(self._either_backward, torchs)
            _backward_libraries[0].impl(
                torch_private.FLASH_BACKWARD, either, dispatch_key, with_keyset=True
            )
        # In torch 2.14, varlen_attn prefers cuDNN, and no public switch reaches that choice.
        self._varlen, name = vars(varlen), torch_private.VARLEN_PREFERS_CUDNN
        self._before = {name: self._varlen[name]}
        self._varlen[name] = lambda device_index: False

    def remove(self) -> None:
        self._library = None  # Its kernels go with it.
        self._varlen.update(self._before)
        if not _our_states:
            _backward_libraries.clear()

    def _either_backward(self, torchs: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        """Runs the backward kernel of whoever drew the dropout mask, active by now or not."""
        dropout_p, state = arguments[10], arguments[12]
        ours = self._library is not None
        if dropout_p and state.untyped_storage() in _our_states:
            ours = True
        elif dropout_p and ours:  # It is torch's, or a copy of ours, whose two words are equal.
            ours = len(set(state.view(torch.int64).tolist())) == 1
        if ours:
            return _backward(*arguments, **options)
        return torchs.call_boxed(keys, *arguments, **options)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    request = _request(dropout_p, is_causal, return_debug_mask=return_debug_mask, **options)
    has_cache = seqused_k is not None or block_table is not None
    if num_splits:
        if num_splits != 1 or query_starts is None:
            raise UnsupportedInput(
                f"num_splits is {num_splits}; accepted by the 'vortex' flash back end: None, or 1 "
                "for packed sequences"
            )
        request = request._replace(batch_invariant=True)
    state = _random_state(q.device, dropout_p)
    call = _call(q, k, v, query_starts, key_starts, Packed(max_q, max_k), request, state)
    if has_cache:
        out, lse = _from_cache(call, max_q, max_k, seqused_k, block_table)
    else:
        out, lse = backend.plan_for(call).run(call.tensors)
    out, lse = (
        (out, lse.T.contiguous()) if isinstance(call.keys, Packed) else (out.transpose(1, 2), lse)
    )
    return laid_out(out, q), lse, state, state.new_empty(()), q.new_empty(0)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    request = _request(dropout_p, is_causal, **options)
    call = _call(q, k, v, query_starts, key_starts, Packed(max_q, max_k), request, state)
    return tuple(map(laid_out, passes.gradients(call, out, lse, grad_out), (q, k, v)))


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, lse, *_ = _forward(*arguments, **options)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise UnsupportedInput("out differs from query in its shape, dtype or device")
    out.copy_(result)
    return lse


def _request(
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> Request:
    for name, value in others.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedInput(
                f"{name} is given, and the 'vortex' flash back end has no such option; "
                "torch.nn.attention.restore_flash_attention_impl() brings torch's own back"
            )
    sides = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    window = window_of(sides)
    return Request(is_causal, scale, window, return_lse=True, dropout_p=dropout_p, in_operator=True)


def _random_state(device: torch.device, dropout_p: float) -> Tensor:
    """The two words that torch keeps for the backward pass. Each holds our seed."""
    if not dropout_p:
        return torch.empty(2, dtype=torch.uint64, device=device)
    state = backend.new_seed(device).repeat(2).view(torch.uint64)
    _our_states.add(state.untyped_storage())
    return state


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    packed: Packed,
    request: Request,
    state: Tensor,
) -> Call:
    # These are torch's own limits, and those of the backward kernels.
    if q.element_size() != 2 or not WIDEST_ON_CHIP >= q.shape[-1] == v.shape[-1]:
        raise UnsupportedInput(
            f"query is {q.dtype} of head dim {q.shape[-1]}, and value has {v.shape[-1]}; accepted "
            f"by the flash back end: bfloat16 or float16, and one head dim up to {WIDEST_ON_CHIP}"
        )
    seed = state.view(torch.int64)[:1] if request.dropout_p else None
    tensors = Tensors(q, k, v, None, None, query_starts, key_starts, seed=seed)
    if query_starts is None and key_starts is None:
        return Call(tensors, request, BATCHED).heads_first()
    return Call(tensors, request, packed)


def _from_cache(call: Call, max_q: int, max_k: int, lengths: Any, table: Any) -> Result:
    """Returns the result where keys are in pages, or each sequence uses only its first ones."""
    tensors, request, _ = call
    k, v, starts = tensors.k, tensors.v, tensors.key_starts
    if request.dropout_p or tensors.query_starts is None:
        raise UnsupportedInput("accepted with seqused_k or block_table: cum_seq_q, and no dropout")
    if table is None or lengths is None:
        if starts is None:
            raise UnsupportedInput(
                "cum_seq_k is None; accepted with that: seqused_k and block_table"
            )
        if lengths is None:
            lengths = starts.diff()
        else:  # Each token is a page of its own.
            k, v = k[:, None], v[:, None]
            table = starts[:-1, None] + torch.arange(max_k, dtype=torch.int32, device=k.device)
    cache = tensors._replace(k=k, v=v, key_starts=None, page_table=table, key_lengths=lengths)
    return backend.run(cache, request, backend.Paged(max_q))


_FORWARD_KERNELS: dict[str, Any] = {
    torch_private.FLASH_FORWARD: _forward,
    torch_private.FLASH_FORWARD_INTO: _forward_into,
}
