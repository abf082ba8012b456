"""Whatever relies on seeing torch's own SDPA being called, and would miss our kernel."""

from __future__ import annotations

import sys

import torch
import torch.nn.functional as F
from torch.backends import cuda

from vortex_kernels import torch_private
from vortex_kernels.integrations.sdpa import rule
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.ops import checks


def are_watching(call: SdpaCall) -> bool:
    """A quick test. Where it fails and nothing traces, `reason_for_torch` has none."""
    return torch.overrides.has_torch_function(call) or torch_private.is_transforming()


def reason_for_torch(call: SdpaCall) -> str | None:
    """Names the tracer, exporter, counter or tensor subclass that must see this call, if any."""
    if torch_private.function_mode_count():
        for mode in torch_private.function_modes():
            # torch's own set a default device, or serve a tracer that records our operators.
            if not type(mode).__module__.startswith("torch."):
                return f"under {type(mode).__name__}"
    if torch.compiler.is_compiling():
        return "in an ONNX export" if _is_exporting_to_onnx() else None
    if torch.overrides.has_torch_function(call[:4]) and not all(map(checks.is_plain, call.tensors)):
        return rule.obstacle(call, "exact")
    if torch_private.dispatch_mode_count():
        for mode in torch_private.dispatch_modes():
            if type(mode) in torch_private.SELECTIVE_MODES:
                if call.dropout_p:  # torch's operator saves its seed along with its output.
                    return "dropout under eager selective checkpointing"
            elif not mode.is_infra_mode():
                return f"under {type(mode).__name__.strip('_')}"
    if (
        torch_private.has_tangents()
        or torch_private.is_transforming()
        or torch_private.is_jit_tracing()
    ):
        return "under a function transform or torch.jit.trace"
    return None


def under_context_parallel() -> bool:
    """Whether torch's `context_parallel` has wrapped SDPA, so that K and V are only one shard."""
    held = F.scaled_dot_product_attention
    if held is torch_private.sdpa:
        return False
    beneath_ours = getattr(held, "replaced", held)
    return beneath_ours is not torch_private.sdpa and "torch.distributed" in str(
        beneath_ours.__module__
    )


@torch_private.constant_when_compiled
def backends_are_narrowed() -> bool:
    """Returns whether `sdpa_kernel` or `torch.backends.cuda` has left torch no choice."""
    fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return sum(fused) + cuda.math_sdp_enabled() < 2


@torch_private.constant_when_compiled
def _is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
