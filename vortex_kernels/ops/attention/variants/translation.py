"""Traces noted calls with torch's tracer, differentiates them with autograd, and lists the result.

Each element that is read from a captured tensor is an input of the trace, and its indices are
outputs. So the whole trace is on single numbers.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch.autograd.graph import get_gradient_edge

from vortex_kernels import torch_private
from vortex_kernels.ops.attention.variants import lowering
from vortex_kernels.ops.attention.variants.lowering import Lowering, Untranslatable
from vortex_kernels.ops.attention.variants.program import INPUTS, FlexProgram, Node

# A function of torch's, its arguments and its keywords. An int there is the place of an earlier
# call, and a tuple starts with a constant. The function may also be "input", "number" or "load".
TorchCall = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]
_Result = TypeVar("_Result")


class Functions(NamedTuple):
    """A score function and a mask function, as they were noted. It holds none of their numbers."""

    calls: tuple[TorchCall, ...]
    tensors: tuple[tuple[torch.dtype, int], ...]
    score: int | None
    mask: int | None


def _in_own_thread(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Moves a function to a thread with none of the caller's modes: autocast, hooks or tracers."""

    @functools.wraps(function)
    def call(*arguments: Any) -> _Result:
        return _thread(os.getpid()).submit(function, *arguments).result()

    return call


@functools.cache
def _thread(process: int) -> ThreadPoolExecutor:
    """Returns the tracer's thread. It stays, as torch 2.11 can keep a pointer into it."""
    return ThreadPoolExecutor(1, "vortex_kernels tracer")


@_in_own_thread
def translate(functions: Functions, numbers: Sequence[Any]) -> FlexProgram:
    """Where `numbers` has a dtype, that number is an argument: one more captured tensor."""
    tensors, given = list(functions.tensors), iter(numbers)
    leaves: dict[int, tuple[Node, tuple[int, ...]]] = {}  # Each has the places of its indices.
    for place, (function, arguments, _) in enumerate(functions.calls):
        if function == "input":
            leaves[place] = Node(*arguments), ()
        elif function == "load":
            slot, *indices = arguments
            leaves[place] = Node("load", tensors[slot][0], value=slot), tuple(indices)
        elif function == "number" and isinstance(number := next(given), torch.dtype):
            leaves[place] = Node("load", number, value=len(tensors)), ()
            tensors.append((number, 0))
        elif function == "number":
            leaves[place] = Node("constant", dtype_of(number), value=number), ()
    plain = [place for place, call in enumerate(functions.calls) if call[0] == "number"]
    floats = [place for place, (node, _) in leaves.items() if node.dtype.is_floating_point]
    score_dtype = leaves[0][0].dtype
    tie: Any = torch.zeros((), requires_grad=True).clamp(min=0)  # torch's versions differ here.
    passes_ties = bool(tie.grad_fn(torch.ones(())))

    def run(*inputs: torch.Tensor) -> Any:
        known = dict(zip(leaves, inputs, strict=True))
        by = {place: known[place].requires_grad_() for place in floats if place not in plain}
        for place, call in enumerate(functions.calls):
            if place not in known:
                known[place] = _replayed(call, known, plain, passes_ties)
        indices = [[known[i] for i in own] for _, own in leaves.values()]
        score = mask = None
        slopes: dict[int, Any] = {}
        if functions.score is not None:
            score = known[functions.score].to(score_dtype)
        if score is not None and score.requires_grad:
            slopes = _derivatives(score, by)
        if functions.mask is not None:
            mask = known[functions.mask]
        return indices, score, slopes, mask

    graph = _trace(run, [node.dtype for node, _ in leaves.values()])
    indices, score, slopes, mask = graph.unflattened
    inputs = zip(graph.inputs, leaves.values(), indices, strict=True)
    places = dict(zip(leaves, graph.inputs, strict=True))
    lower = Lowering({name: (node, own) for name, (node, _), own in inputs}, map(places.get, plain))
    slope = None if score is None else lower.cast(slopes.pop(0, 0), score_dtype)
    load_slopes = tuple((lower(places[x]), lower.cast(by, score_dtype)) for x, by in slopes.items())
    score, mask = (None if x is None else lower(x) for x in (score, mask))
    return FlexProgram(tuple(lower.nodes), tuple(tensors), score, slope, load_slopes, mask)


@functools.lru_cache(maxsize=4096)
@_in_own_thread
def outcome(call: TorchCall) -> torch.dtype | str | None:
    """Returns the dtype of a call's result, or why it is refused. Dtypes stand for its tensors.

    It is None where the result is no tensor.
    """
    function, arguments, keywords = call
    given = [*arguments, *(x for _, x in keywords)]
    dtypes = list(dict.fromkeys(x for x in given if isinstance(x, torch.dtype)))

    def run(*inputs: torch.Tensor) -> Any:
        result = _replayed(call, dict(zip(dtypes, inputs, strict=True)), ())
        if isinstance(result, tuple) and any(isinstance(x, torch.Tensor) for x in result):
            raise Untranslatable("it gives several tensors")
        return result if isinstance(result, torch.Tensor) else None

    try:
        graph = _trace(run, dtypes)
        if graph.unflattened is None:
            return None
        pairs = zip(graph.inputs, dtypes, strict=True)
        lower = Lowering({name: (Node(INPUTS[0], dtype), ()) for name, dtype in pairs})
        place = lower(graph.unflattened)
    except Exception as error:
        return f"{function.__name__}: {str(error).strip().splitlines()[0]}"
    return lower.nodes[place].dtype


def _derivatives(result: torch.Tensor, leaves: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns the derivative of `result` by each leaf that it depends on.

    This calls autograd's nodes itself. Its engine cannot run in a forked child, and once it has run
    here, it could not run in the user's either.
    """
    ends = {get_gradient_edge(leaf).node: place for place, leaf in leaves.items()}
    sums: dict[Any, torch.Tensor] = {get_gradient_edge(result).node: torch.ones_like(result)}
    with torch.no_grad():
        while inner := sums.keys() - ends.keys():
            node = max(inner, key=torch_private.node_number)  # All its users are later.
            terms = node(sums.pop(node))
            terms = terms if isinstance(terms, tuple) else (terms,)
            for (earlier, _), term in zip(node.next_functions, terms, strict=True):
                if earlier is not None and term is not None:
                    like = earlier._input_metadata[0]
                    term = term.to(like.dtype).reshape(like.shape)
                    sums[earlier] = sums[earlier] + term if earlier in sums else term
    return {place: sums[node] for node, place in ends.items() if node in sums}


def _replayed(
    call: TorchCall, known: dict[Any, Any], numbers: Sequence[int], passes_ties: bool = True
) -> Any:
    """Returns a call's result. `numbers` has the places of the Python numbers.

    Those are tensors here, baked in or not, so that a result is the same either way. `passes_ties`
    is whether `clamp` has a derivative of 1 on a bound that is a number.
    """
    function, arguments, keywords = call
    places = [x for x in (*arguments, *(x for _, x in keywords)) if not isinstance(x, tuple)]
    beside = [known[x] for x in places if x not in numbers]

    def value_of(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return argument[0]
        value = known[argument]
        if argument not in numbers:
            return value
        # The cast makes it promote as a number does. `Lowering` does not round by it.
        return value.to(torch.result_type(beside[-1], 1.0 if value.is_floating_point() else 1))

    given = [value_of(x) for x in arguments]
    if changes_in_place(function.__name__) or ("inplace", (True,)) in keywords:
        given[0] = given[0].clone()
    result = function(*given, **{name: value_of(x) for name, x in keywords})
    if function.__name__ == "clamp" and numbers and len(beside) == 1 and result.requires_grad:
        # Its derivative on a bound is not the same with tensors as with numbers.
        bounds = [known[x].to(result.dtype) for x in places if x in numbers]
        passes = result == beside[0]
        for bound in () if passes_ties else bounds:
            passes = passes & (result != bound)
        return torch.where(passes, beside[0], result.detach())
    # torch has no derivative for this one, which would stop even a call that needs none.
    return result.detach() if "floordiv" in function.__name__.replace("_", "") else result


def dtype_of(number: Any) -> torch.dtype:
    return torch.float64 if isinstance(number, float) else torch.int64


def changes_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name.startswith("__i") and hasattr(int, f"__{name[3:]}")
    return name.endswith("_")


class _Graph(NamedTuple):
    inputs: list[fx.Node]
    unflattened: Any  # What the function returned, with nodes in place of tensors.


def _trace(run: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> _Graph:
    from torch.fx.experimental.proxy_tensor import make_fx  # It is slow to import.

    shapes = []

    def flat(*inputs: torch.Tensor) -> Any:
        results, shape = torch_private.pytree.tree_flatten(run(*inputs))
        shapes.append(shape)
        return results

    table: Any = {
        op: way for op, way in torch_private.decompositions().items() if not lowering.knows(op)
    }
    graph = make_fx(flat, table, "fake")(*[torch.empty((), dtype=x) for x in dtypes]).graph
    outputs: Any = graph.output_node().args[0]
    inputs = list(graph.find_nodes(op="placeholder"))
    return _Graph(inputs, torch_private.pytree.tree_unflatten(outputs, shapes[0]))
