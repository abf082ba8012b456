"""Verdicts: whether `tune` measured torch's SDPA as faster than our kernel, on this torch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from vortex_kernels import timing, torch_private
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Trial, Tuning
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.layout import four_axes
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.problem import FEW_QUERIES, Problem
from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors

_ROUNDS, _SLOT_MS = 3, 2.0


def recall(call: Call, sizes: Sizes, options: Options) -> bool | None:
    """Returns whether torch won at about a checked call's sizes, or None with no verdict."""
    device = call.tensors.q.device
    problem = call.describe(sizes, options, gpus.describe(device), exact=False)
    return _stored(records.gpu_model(device)).get(_key(problem))


def can_measure(problem: Problem) -> bool:
    """Returns whether a timing against SDPA would say which of the two serves the problem best."""
    sizes, options = problem.sizes, problem.options
    top_left = options.top_left or sizes.query_len == sizes.key_len
    return (
        (options.right is None or (options.right == 0 and top_left))
        and options.features <= {"right", "top_left"}
        and not problem.extras
        # Decoding has a new length at each step, and a timing would miss cuDNN's plan for it.
        and sizes.query_len > FEW_QUERIES
        # Otherwise both sides could be our kernel.
        and torch.nn.attention.current_flash_attention_impl() != "vortex"
    )


def measure(problem: Problem, tensors: Tensors, ours: Callable[[Tensors], object]) -> None:
    """Times the forward pass of both, and stores the verdict."""
    q, k, v, mask, *_ = tensors
    theirs = functools.partial(
        torch_private.sdpa,
        *(q, k, v, None if mask is None else four_axes(mask)),
        is_causal=problem.options.right == 0,
        scale=problem.options.scale,
        enable_gqa=problem.sizes.heads != problem.sizes.kv_heads,
    )
    works: list[timing.Work] = [functools.partial(ours, tensors), theirs]
    refused = []
    with torch.cuda.device(q.device):
        try:
            theirs()
        except RuntimeError as error:  # Its math back end may run out of memory, or refuse.
            works, refused = works[:1], [Trial({"TORCH": True}, dropped=str(error).splitlines()[0])]
        rounds = timing.race(works, _ROUNDS, slot_ms=_SLOT_MS)
    trials = [Trial({"TORCH": i == 1}, timing.Time.of(ms)) for i, ms in enumerate(rounds)]
    trials.sort(key=lambda trial: trial.time.median if trial.time else 0)
    key, model, winner = _key(problem), records.gpu_model(q.device), trials[0].constants
    records.remember(key, Tuning("sdpa", key, model, winner, (*trials, *refused), False))
    _stored(model)[key] = winner["TORCH"] is True


@functools.cache
def _stored(model: str) -> dict[str, bool]:
    """Returns a GPU model's verdicts. They are read once, so no other process moves a route."""
    keys = [key for key in records.keys(model) if key.startswith("sdpa ")]
    found = {key: records.recall(model, key) for key in keys}
    return {key: each.constants.get("TORCH") is True for key, each in found.items() if each}


def _key(problem: Problem) -> str:
    """Returns the verdict's name in users' files. Counts go up to a power of two."""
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
    return " ".join([*words, f"torch={torch.__version__}"])
