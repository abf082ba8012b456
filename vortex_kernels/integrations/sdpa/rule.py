"""The rule that sends an SDPA call to torch. It reads only the call and the GPU's architecture.

Nothing here is timed, and torch.compile can follow all of it. So a call has the same route eager
and compiled, when a checkpoint runs it again, and on every rank.
"""

from __future__ import annotations

import torch

from vortex_kernels import torch_private, tracing
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.api.backend import FEW_QUERIES, MAX_DIM, WIDEST_ON_CHIP, gpus

SMALL_MASK = "torch is faster on a mask's gradient with few keys"

_HOPPER = 90
_WITH_TCGEN05 = range(100, 110)  # Their fastest tensor-core instructions, which we do not use.
_WIDEST_IN_CUDNN = 128  # in both passes, on those GPUs
_KEYS_OF_A_SMALL_MASK = 256
# The wide kernels' tiles are at least 64 queries by 128 keys, and fp32 takes a pass of its own.
_FEW_FP32_QUERIES, _FEW_WIDE_QUERIES, _FEW_KEYS = 128, 16, 128


def obstacle(call: SdpaCall, precision: str, wait: bool = True) -> str | None:
    """Returns why no kernel of ours may take the call, or None.

    A malformed call goes to torch too, which raises its own error.
    """
    q, k, v, _ = tensors = call.tensors
    if any(isinstance(x, torch.Tensor) and x.is_nested for x in tensors):
        return "nested tensors"
    if q is None or k is None or v is None or not all(checks.is_plain(x) for x in tensors):
        return "not a plain tensor"
    if not runs_on(q.device, precision):
        return "not on a CUDA GPU"
    if q.is_cuda and capability(q.device) < gpus.LOWEST_CAPABILITY:
        return f"our kernels need {gpus.OLDEST}"
    if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"no kernel for {q.dtype}"
    if not call.is_well_formed():
        return "the arguments do not fit together"
    if q.numel() == 0 or k.numel() == 0 or v.numel() == 0:
        return "an input is empty"
    widest = max(q.shape[-1], v.shape[-1])
    if widest > MAX_DIM:
        return f"no kernel for head dims past {MAX_DIM}"
    if call.is_training:
        if precision == "int8":
            return "int8 has no gradient and no dropout"
        if q.dtype == torch.float32:
            return "torch's backward is faster in fp32"
    if call.dropout_p and not wait:
        return "dropout would change when the kernel is ready"
    return None


def stays_ours(call: SdpaCall, by_name: bool) -> bool:
    """Returns whether a call with no obstacle is ours, whatever is said of torch's speed.

    `by_name` is for `ModelNew`. The rest are calls that torch would give to its math path.
    """
    q, k, v, mask = call.tensors
    if not q.is_cuda or (by_name and capability(q.device) != _HOPPER):
        return True
    if any(x.dim() != 4 or x.shape[0] != q.shape[0] or x.stride(-1) != 1 for x in (q, k, v)):
        return True
    if k.shape[1] != v.shape[1] or (q.shape[1] != k.shape[1] and not call.enable_gqa):
        return True
    if any(x.shape[-1] * x.dtype.itemsize % 16 for x in (q, v)):
        return True
    return mask is not None and (call.is_causal or mask.stride()[-1:] != (1,))


def where_torch_is_faster(call: SdpaCall, precision: str) -> str | None:
    """Returns why torch's kernel is faster, or None. The call is on four axes, on a GPU."""
    q, sizes = call.query, call.sizes
    gpu, widest = capability(q.device), max(sizes.head_dim, sizes.value_dim)
    if gpu in _WITH_TCGEN05 and q.dtype != torch.float32 and precision != "int8":
        # cuDNN makes a plan for each new length, which decoding would pay at every step.
        takes = sizes.query_len > FEW_QUERIES and widest <= _WIDEST_IN_CUDNN
        if takes and not call.has_causal_bias and not tracing.needs_gradient(call.tensors[3:]):
            return "cuDNN has tensor-core instructions here that our kernels do not use"
    if gpu != _HOPPER or (q.dtype != torch.float32 and widest <= WIDEST_ON_CHIP):
        return None
    # With fewer heads than SMs, torch leaves some idle. With GQA, it needs copies of K and V.
    if sizes.batch * sizes.heads < gpus.H100.multiprocessors or sizes.heads != sizes.kv_heads:
        return None
    if q.dtype == torch.float32:
        few = widest > 64 and sizes.query_len < _FEW_FP32_QUERIES and sizes.key_len > 64
        return "torch is faster on a few fp32 queries" if few and precision != "int8" else None
    if sizes.key_len <= _FEW_KEYS or sizes.query_len < _FEW_WIDE_QUERIES:
        return "torch is faster on wide heads with few keys or queries"
    return None


def learns_a_small_mask(call: SdpaCall) -> bool:
    """Returns whether only our kernels for short sequences would beat torch's on this call."""
    learns = call.query.is_cuda and tracing.needs_gradient(call.tensors[3:])
    return learns and not call.dropout_p and call.key.shape[-2] <= _KEYS_OF_A_SMALL_MASK


def runs_on(device: torch.device, precision: str) -> bool:
    """Returns whether we serve the device. On the CPU, torch lacks only the 8-bit rounding."""
    return device.type == "cuda" or (device.type == "cpu" and precision == "int8")


@torch_private.constant_when_compiled
def capability(device: torch.device) -> int:
    return gpus.describe(device).capability
