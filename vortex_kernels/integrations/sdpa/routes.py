"""Decides whether an SDPA call takes our kernel or torch's, once for each signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.sdpa import scopes
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops import tracing
from vortex_kernels.ops.attention import (
    decoding,
    dispatch,
    eager_gradient,
    gpus,
    plan,
    versus_torch,
)
from vortex_kernels.ops.attention.inputs import Inputs, MaxLengths, Sizes, check
from vortex_kernels.ops.attention.options import Options, parse
from vortex_kernels.ops.attention.specialisation import traits_of
from vortex_kernels.ops.plans import NO_SIGNATURE, signature, typed


class Request(NamedTuple):
    """What the caller adds to SDPA's arguments."""

    precision: str
    static: bool = False
    in_operator: bool = False
    host_bound: bool = False

    def given(self, call: Call) -> tuple[Any, ...]:
        """In the order that `parse` takes."""
        return call.causal, call.scale, None, None, self.precision, False, self.static, None


class _Route(NamedTuple):
    run: Callable[[Call], torch.Tensor]
    kernel: str
    reason: str
    lasting: bool = True


def run(call: Call, request: Request) -> torch.Tensor:
    key: Hashable
    q, k, v, mask = call[:4]
    try:
        of_mask = None if mask is None else signature(mask)
        key = request, typed(call[4:]), signature(q), signature(k), signature(v), of_mask
        route = dispatch.recall(key)
    except NO_SIGNATURE:
        key = route = None
    if route is None:
        # A causal bias's signature would not tell its kind.
        route = _new_route(call, request, None if call.has_causal_bias else key)
    out = route.run(call)
    scopes.count(route.kernel, route.reason)
    return out


def _new_route(call: Call, request: Request, key: Hashable) -> _Route:
    """While decoding, it is that of a call with nearly as many keys."""
    family = key and decoding.family(Inputs(*call[:4]))
    family = family and (request, typed(call[4:]), family)
    if (relative := dispatch.recall(family)) is None:
        route = _choose(call, request)
    elif relative.kernel == "torch":
        route = relative
    else:
        route = relative._replace(run=_ours(call, call.inputs(), request))
    if route.lasting:
        dispatch.remember(key, route)
        dispatch.remember(family, route)
    return route


def _choose(call: Call, request: Request) -> _Route:
    if reason := call.obstacle(request.precision):
        return _in_torch(reason)
    inputs, given = call.inputs(), request.given(call)
    try:
        sizes = check(inputs, None)
        options = parse(sizes.head_dim, *given)
        if not inputs.q.is_cuda:
            return _Route(_ours(call, inputs, request), "reference", "not on a CUDA GPU")
        gpu = gpus.describe(inputs.q.device)
        plan.check_supported(inputs, sizes, request.precision, gpu)
    except UnsupportedInput as error:
        return _in_torch(str(error))
    if 0 in sizes:
        return _in_torch("an input is empty")

    torch_wins, reason = _verdict(
        inputs, sizes, options, lambda: _ours(call, inputs, request), call
    )
    if torch_wins is not False:
        return _in_torch(reason)._replace(lasting=torch_wins is not None)
    return _Route(_ours(call, inputs, request), _kernel_name(inputs, sizes, options), reason)


def count_attention(inputs: Inputs, max_lengths: MaxLengths, **keywords: Any) -> None:
    """Enters a call of `attention` or `attention_varlen`, with these keywords, in the reports."""
    if torch.compiler.is_compiling() or not scopes.reports():
        return
    if not inputs.q.is_cuda:
        return scopes.count("reference", "not on a CUDA GPU")
    sizes = check(inputs, max_lengths)
    options = parse(sizes.head_dim, return_lse=False, static=False, kernel=None, **keywords)
    scopes.count(_kernel_name(inputs, sizes, options), "SDPA has no such option")


def _kernel_name(inputs: Inputs, sizes: Sizes, options: Options) -> str:
    rounds = traits_of(inputs, sizes, options, gpus.describe(inputs.q.device)).kernel.is_int8
    return "int8" if rounds and not tracing.needs_gradient(inputs) else "exact"


def _verdict(
    inputs: Inputs,
    sizes: Sizes,
    options: Options,
    prepare_ours: Callable[[], Callable[[Call], torch.Tensor]],
    call: Call,
) -> tuple[bool | None, str]:
    """Whether torch is faster, or None if that cannot be found out just now; and the reason."""
    torch_wins = versus_torch.recall(inputs, sizes, options)
    if torch_wins is None and versus_torch.is_timed(inputs.q.device):
        reason = versus_torch.table_prefers_torch(inputs, sizes, options)
        return reason is not None, reason or "the table prefers it"
    if torch_wins is None:
        if plan.is_capturing(inputs.q.device):
            return None, "not yet measured, and a graph is being captured"
        try:
            ours = functools.partial(prepare_ours(), call)
            torch_wins = versus_torch.measure(inputs, sizes, options, ours)
        except torch.OutOfMemoryError:
            return True, "too little memory to measure"
    return torch_wins, "measured as faster"


def _in_torch(reason: str) -> _Route:
    return _Route(scopes.call_torch, "torch", reason)


def _ours(call: Call, inputs: Inputs, request: Request) -> Callable[[Call], torch.Tensor]:
    """Compiles what it needs, unless there is a gradient."""
    given = request.given(call)
    if tracing.needs_gradient(inputs):
        return lambda call: call.shaped(eager_gradient.attend(call.inputs(), given, None)[0])
    given = (*given, request.in_operator, request.host_bound)
    if any(ours is not theirs for ours, theirs in zip(inputs[:4], call[:4], strict=True)):
        return lambda call: call.shaped(dispatch.run(call.inputs(), given, None)[0])
    launch = dispatch.make_plan(inputs, given, None)
    return lambda call: launch(Inputs(*call[:4]))[0]
