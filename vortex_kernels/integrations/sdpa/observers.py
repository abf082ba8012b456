"""Whatever relies on seeing torch's own SDPA being called, and would miss our kernel."""

from __future__ import annotations

import sys

import torch
import torch.nn.functional as F
from torch.utils import _python_dispatch

from vortex_kernels import tracing
from vortex_kernels.integrations.sdpa import rule
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.selection.verdicts import torch_sdpa


def are_watching(call: Call) -> bool:
    """A quick test. Where it fails and nothing traces, `reason_for_torch` has none."""
    return torch._C._has_torch_function(call) or torch._C._are_functorch_transforms_active()


def reason_for_torch(call: Call) -> str | None:
    """Names the tracer, exporter, counter or tensor subclass that must see this call, if any."""
    if torch._C._len_torch_function_stack():
        for mode in torch.overrides._get_current_function_mode_stack():
            # torch's own set a default device, or serve a tracer that records our operators.
            if not type(mode).__module__.startswith("torch."):
                return f"under {type(mode).__name__}"
    if torch.compiler.is_compiling():
        return "in an ONNX export" if _is_exporting_to_onnx() else None
    if torch.overrides.has_torch_function(call[:4]) and not all(map(checks.is_plain, call.tensors)):
        return rule.obstacle(call, "exact")
    if torch._C._len_torch_dispatch_stack():
        for mode in _python_dispatch._get_current_dispatch_mode_stack():
            if not mode.is_infra_mode():
                return f"under {type(mode).__name__.strip('_')}"
    if (
        tracing.has_tangents()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    ):
        return "under a function transform or torch.jit.trace"
    return None


def under_context_parallel() -> bool:
    """Whether torch's `context_parallel` has wrapped SDPA, so that K and V are only one shard."""
    held = F.scaled_dot_product_attention
    if held is torch_sdpa:
        return False
    beneath_ours = getattr(held, "replaced", held)
    return beneath_ours is not torch_sdpa and "torch.distributed" in str(beneath_ours.__module__)


@tracing.constant_when_compiled
def backends_are_narrowed() -> bool:
    """Whether `sdpa_kernel`, or a switch in `torch.backends.cuda`, has ruled one of torch's out."""
    return not (
        torch._C._get_flash_sdp_enabled()
        and torch._C._get_mem_efficient_sdp_enabled()
        and torch._C._get_cudnn_sdp_enabled()
        and torch._C._get_math_sdp_enabled()
    )


@tracing.constant_when_compiled
def _is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
