"""Every private name of torch's that the package uses. A new torch may break any of them.

Each has no public twin, or one that is too slow for a call's path. tests/test_torch_private.py
checks what we rely on in each.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.jit import _builtins
from torch.utils import _python_dispatch, _pytree, checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C

# Tensors and operators.
pytree = _pytree
sdpa = _C._nn.scaled_dot_product_attention  # `override_sdpa` replaces the one in `functional`.
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
FUSED_ATTENTION = (  # The operators that a policy of selective checkpointing knows SDPA by.
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    efficient_attention.default,
)
FLASH_FORWARD, FLASH_BACKWARD = "_flash_attention_forward", "_flash_attention_backward"
FLASH_FORWARD_INTO = "_flash_attention_forward_no_dropout_inplace"  # torch 2.11 lacks it.
VARLEN_PREFERS_CUDNN = "_should_use_cudnn"  # A function in torch.nn.attention.varlen.
assert_async, immutable_zeros = torch._assert_async, torch._efficientzerotensor
increment_version, demangle = _C._increment_version, _C._demangle
parse_schema = _C.parse_schema
register_script_builtin = _builtins._register_builtin
# These lead to torch's C++, past anything that a program has patched into `torch` or `Tensor`.
NATIVE = {
    "Tensor": _C.TensorBase,
    "torch": _C._VariableFunctions,
    "torch_c": _C,
    "torch_nn": _C._nn,
}
NATIVE_MODULES = "torch._C._nn", "torch._C._special"  # Some public functions come from these.

# Devices and streams. A torch without CUDA lacks the two from `getattr`.
exchange_device, restore_device = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device
current_device: Any = getattr(_C, "_cuda_getDevice", None)
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
spin = torch.cuda._sleep  # It keeps the current stream busy for so many cycles.

# Modes and transforms.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_mode_count, function_mode_count = (
    _C._len_torch_dispatch_stack,
    _C._len_torch_function_stack,
)
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
function_modes = torch.overrides._get_current_function_mode_stack
# Selective checkpointing's first and second run. Each has a `policy_fn` if it asks one.
SELECTIVE_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
are_function_modes_on = _C._is_torch_function_mode_enabled
without_overrides, without_subclasses = _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass
is_any_autocast_on, is_jit_tracing = _C._is_any_autocast_enabled, _C._is_tracing
is_profiling = torch.autograd._profiler_enabled
is_transforming = _C._are_functorch_transforms_active
is_transformed = _C._functorch.is_functorch_wrapped_tensor

# Autograd. It numbers each backward pass, and the nodes that each thread makes.
backward_pass, running_node = _C._current_graph_task_id, _C._current_autograd_node
next_node_number = torch.autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without the Python around it, which is for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def function_of(context: type) -> type:
    """Returns the `autograd.Function` that has contexts of this class."""
    return context._forward_cls  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def has_tangents() -> bool:
    """Returns whether forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def has_saved_tensors_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def constant_when_compiled(function: _Function) -> _Function:
    """Does what `torch.compiler.assume_constant_result` does, without its seconds of imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile from tracing a function and all that it calls."""
    frames = _C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, never)


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_tracing_context() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def activation_memory_budget() -> float:
    return torch._functorch.config.activation_memory_budget


def decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table  # It is slow to import.

    return decomposition_table
