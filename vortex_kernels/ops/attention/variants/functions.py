"""From a call's Python functions to their FlexProgram, doing as little again as is safe.

With a closure that has been seen, nothing runs. Otherwise the functions run on stand-ins, and only
if they make new calls are those traced.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private, tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention.variants import closures, translation
from vortex_kernels.ops.attention.variants.lowering import Untranslatable
from vortex_kernels.ops.attention.variants.recording import Notes
from vortex_kernels.ops.attention.variants.translation import Functions, dtype_of

ScoreMod = Callable[..., torch.Tensor]
MaskMod = Callable[..., torch.Tensor]

_MOST_BAKED = 2  # A function's Python numbers are baked in so often, and then become arguments.
_NOT_THE_USERS = Path(torch.__file__).parent, Path(__file__).parent


class _Known(NamedTuple):
    text: str
    slots: tuple[int, ...]  # The places of the captured tensors among the closure's.
    arguments: tuple[Any, ...]  # The numbers that are not baked in.
    shapes: list[torch.Size] | None  # The closure's tensors' shapes, if the functions read any.


_by_closure: dict[Hashable, _Known] = {}
_baked: dict[Hashable, list[tuple[str, ...]]] = {}


def program_of(
    score_mod: ScoreMod | None, mask_mod: MaskMod | None, like: torch.Tensor
) -> tuple[str, list[torch.Tensor]]:
    """Returns the FlexProgram's text and the tensors that it reads. `like` is as in `Notes`."""
    device, wide = like.device, like.dtype == torch.float64
    closure = None if tracing.is_traced() else _closure_of(score_mod, mask_mod)
    known = closure and _by_closure.get((closure.key, wide, device))
    if closure and known and (not known.shapes or known.shapes == closure.shapes):
        text, arguments = known.text, known.arguments
        tensors = [closure.tensors[slot] for slot in known.slots]
    else:
        notes, functions = _noted(score_mod, mask_mod, like)
        numbers = _settled(functions, notes.numbers)
        pairs = zip(notes.numbers, numbers, strict=True)
        arguments = tuple([given for given, kept in pairs if isinstance(kept, torch.dtype)])
        text, tensors = _text_of(tuple(functions), numbers), notes.tensors
        if closure and not notes.did_more and all(id(x) in closure.slots for x in tensors):
            slots = tuple(closure.slots[id(tensor)] for tensor in tensors)
            known = _Known(text, slots, arguments, closure.shapes if notes.read_sizes else None)
            plans.remember(_by_closure, (closure.key, wide, device), known)
    tensors = [_moved(x, device) if x.dim() == 0 and x.device != device else x for x in tensors]
    return text, tensors + [torch.full((), x, dtype=dtype_of(x), device=device) for x in arguments]


def _moved(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a CPU scalar on the device, without a copy, which would wait for the GPU."""
    if not scalar.is_cpu:
        return scalar
    if tracing.is_traced() or scalar.requires_grad:
        return scalar.to(device)
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def _closure_of(*functions: Any) -> closures.Closure | None:
    try:
        return closures.Closure(*functions)
    except closures.Unknown:
        return None


def _noted(score_mod: Any, mask_mod: Any, like: torch.Tensor) -> tuple[Notes, Functions]:
    notes, results, compiling = Notes(like), [], torch.compiler.is_dynamo_compiling()
    # Where torch.compile has given up on this function, it must leave the user's alone too.
    result_of = Notes.result_of if compiling else _uncompiled()
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        try:
            results.append(
                None if function is None else result_of(notes, function, name == "mask_mod")
            )
        except Exception as error:
            if compiling:
                raise
            raise UnsupportedInput(_refusal(name, function, error)) from error
    return notes, notes.functions(*results)


@functools.cache
def _uncompiled() -> Callable[..., int]:
    return torch.compiler.disable(Notes.result_of)


def _refusal(name: str, function: Any, error: Exception) -> str:
    reason = str(error) if isinstance(error, Untranslatable) else repr(error)
    frames = traceback.extract_tb(error.__traceback__)
    if code := getattr(function, "__code__", None):  # For what is wrong with its result.
        frames.insert(0, traceback.FrameSummary(code.co_filename, code.co_firstlineno, name))
    own = [x for x in frames if not any(map(Path(x.filename).is_relative_to, _NOT_THE_USERS))]
    place = f"\n{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{name} cannot be translated: {reason}{place}"


def _settled(functions: Functions, numbers: Sequence[Any]) -> tuple[Any, ...]:
    """Returns each number's text where it is baked in, and its dtype where it is an argument."""
    if tracing.is_traced():  # torch has its own way to tell which vary.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return tuple([repr(x) if has_static_value(x) else dtype_of(x) for x in numbers])
    texts = tuple(map(repr, numbers))
    seen = _baked.get(functions) or plans.remember(_baked, functions, [])
    if texts not in seen and len(seen) < _MOST_BAKED:
        seen.append(texts)
    if texts in seen:
        return texts
    return tuple(
        text if all(text == other for other in others) else dtype_of(number)
        for number, text, *others in zip(numbers, texts, *seen, strict=True)
    )


@torch_private.constant_when_compiled
def _text_of(functions: tuple[Any, ...], numbers: tuple[Any, ...]) -> str:
    return _translated(Functions(*functions), numbers)


@functools.lru_cache(maxsize=1024)
def _translated(functions: Functions, numbers: tuple[Any, ...]) -> str:
    values = [
        x if isinstance(x, torch.dtype) else int(x) if x.lstrip("-").isdigit() else float(x)
        for x in numbers
    ]
    try:
        return translation.translate(functions, values).text()
    except (Untranslatable, RuntimeError) as error:
        raise UnsupportedInput(
            f"a function or its derivative cannot be translated: {error}"
        ) from error
