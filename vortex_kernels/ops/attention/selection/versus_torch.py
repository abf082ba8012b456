"""Where torch's SDPA is known to be faster than our kernels: by our table, or by a measurement."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from vortex_kernels import timing, tracing
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Trial, Tuning
from vortex_kernels.ops.attention import gpus
from vortex_kernels.ops.attention.layout import WIDEST_ON_CHIP, four_axes
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.tensors import Tensors

# `torch.nn.functional` has the same function, except under `override_sdpa`.
torch_sdpa = torch._C._nn.scaled_dot_product_attention

_Attend = Callable[[Tensors], torch.Tensor]

_TIMED_GPU, _TIMED_TORCH = "NVIDIA H100 80GB HBM3", "2.11."
_ROUNDS, _SLOT_MS = 3, 2.0
_SPARE_COLUMNS = 64
# The wide kernels' tiles are at least 64 queries by 128 keys, and fp32 takes a pass of its own.
_FEW_FP32_QUERIES, _FEW_WIDE_QUERIES, _FEW_KEYS = 128, 16, 128


@tracing.constant_when_compiled
def is_timed(device: torch.device) -> bool:
    """Whether the table holds: for the whole of the card, and the torch, that it was made on."""
    return (
        records.gpu_model(device) == _TIMED_GPU
        and torch.__version__.startswith(_TIMED_TORCH)
        and gpus.describe(device) == gpus.H100
    )


def flash_is_ours() -> bool:
    """Then a measurement could time our kernel against itself, and store that as torch's time."""
    return torch.nn.attention.current_flash_attention_impl() == "vortex"


def table_prefers_torch(problem: Problem) -> str | None:
    """Why torch is faster, on a GPU that has been timed."""
    sizes = problem.sizes
    widest, heads = max(sizes.head_dim, sizes.value_dim), sizes.batch * sizes.heads
    # With fewer heads than SMs, torch leaves some idle. With GQA, it takes its slow math path.
    if heads < gpus.H100.multiprocessors or sizes.heads != sizes.kv_heads:
        return None
    if problem.dtype == torch.float32:
        if (
            problem.options.precision != "int8"
            and widest > 64
            and sizes.query_len < _FEW_FP32_QUERIES
        ):
            return "torch is faster on a few fp32 queries" if sizes.key_len > 64 else None
    elif widest > WIDEST_ON_CHIP and (
        sizes.key_len <= _FEW_KEYS or sizes.query_len < _FEW_WIDE_QUERIES
    ):
        return "torch is faster on wide heads with few keys or queries"
    return None


def recall(problem: Problem, device: torch.device, training: bool = False) -> bool | None:
    """Whether torch won, on this GPU model, at about these sizes."""
    found = records.recall(records.gpu_model(device), _key(problem, training))
    return None if found is None else found.constants.get("TORCH") is True


def measure(problem: Problem, tensors: Tensors, ours: _Attend, training: bool = False) -> bool:
    """Times both, remembers the result, and returns whether torch won.

    In `training` a call is a forward and a backward pass. The caller's graph and generator are left
    as they were.
    """
    sizes, options, device = problem.sizes, problem.options, tensors.q.device

    def theirs(tensors: Tensors) -> torch.Tensor:
        q, k, v, mask, *_ = tensors
        return torch_sdpa(
            *(q, k, v, None if mask is None else four_axes(mask), options.dropout_p),
            is_causal=options.right == 0,
            scale=options.scale,
            enable_gqa=sizes.heads != sizes.kv_heads,
        )

    timed = _both_passes if training else torch.no_grad()(lambda attend, x: attend(x))
    works: list[timing.Work] = [functools.partial(timed, each, tensors) for each in (ours, theirs)]
    with torch.cuda.device(device), torch.random.fork_rng([device]):
        refusal = None
        try:
            works[1]()
        except RuntimeError as error:  # Its math back end may run out of memory, or refuse.
            works, refusal = works[:1], str(error).splitlines()[0]
        rounds = timing.race(works, _ROUNDS, slot_ms=_SLOT_MS)
    trials = [Trial({"TORCH": i == 1}, timing.Time.of(ms)) for i, ms in enumerate(rounds)]
    trials.sort(key=lambda trial: trial.time.median if trial.time else 0)
    if refusal:
        trials.append(Trial({"TORCH": True}, dropped=refusal))
    key, winner = _key(problem, training), trials[0].constants
    records.remember(
        key, Tuning("sdpa", key, records.gpu_model(device), winner, tuple(trials), False)
    )
    return bool(winner["TORCH"])


def _both_passes(attend: _Attend, tensors: Tensors) -> None:
    # The hooks take the place of a checkpoint's, which would count what is saved here.
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        own = [x.clone() if x is not None and x.is_inference() else x for x in tensors[:4]]
        # torch files cuDNN's plans under q's strides, but builds the gradient's into them too. With
        # the caller's strides, a plan from here would give its own backward pass wrong results.
        width = tensors.q.shape[-1]
        own[0] = torch.nn.functional.pad(tensors.q.detach(), (0, _SPARE_COLUMNS))[..., :width]
        leaves = [x.detach().requires_grad_() for x in own[:3] if x is not None]
        if (mask := own[3]) is not None and mask.requires_grad:
            leaves.append(mask := mask.detach().requires_grad_())
        out = attend(Tensors(leaves[0], leaves[1], leaves[2], mask))
        torch.autograd.grad(out, leaves, out.detach())


def sdpa_can_express(problem: Problem) -> bool:
    sizes, options = problem.sizes, problem.options
    top_left = options.top_left or sizes.query_len == sizes.key_len
    plain_band = options.right is None or (options.right == 0 and top_left)
    return plain_band and options.features <= {"right", "top_left"} and problem.sink_dtype is None


def _key(problem: Problem, training: bool = False) -> str:
    """Users' files hold this text, so it must not change. Counts go up to a power of two."""
    sizes, options, mask = problem.sizes, problem.options, problem.mask
    counts = {"rows": sizes.batch * sizes.heads, "queries": sizes.query_len, "keys": sizes.key_len}
    words = ["sdpa", options.precision, str(problem.dtype).removeprefix("torch.")]
    words += [f"{name}<={1 << (count - 1).bit_length()}" for name, count in counts.items()]
    words += [f"group={sizes.heads // sizes.kv_heads}", f"dims={sizes.head_dim},{sizes.value_dim}"]
    if options.right == 0:
        words.append("causal")
    if mask:
        kind = "mask" if mask.dtype == torch.bool else "bias"
        words.append(f"{kind}_per_{'query' if mask.per_query else 'key'}")
    return " ".join(words + ["training"] * training + ["dropout"] * (options.dropout_p > 0))
