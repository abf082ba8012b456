"""torch's private names stand in one file, and each does on this torch what we rely on."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import varlen
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tests.support import ROOT
from vortex_kernels import torch_private as private

X = torch.ones(1, 2, 3, 8)


def test_no_other_file_names_one():
    for path in set((ROOT / "vortex_kernels").rglob("*.py")) - {
        ROOT / "vortex_kernels/torch_private.py"
    }:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom | ast.Import):
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [module + alias.name for alias in node.names]
            assert not [x for x in names if re.match(r"(torch|F)(\.\w+)*\._(?!_)", x)], path


def test_tensors_and_operators():
    assert private.sdpa is F.scaled_dot_product_attention
    assert {F.linear.__module__, torch.special.erf.__module__} == set(private.NATIVE_MODULES)
    assert private.NATIVE["Tensor"].add(X, 1).equal(private.NATIVE["torch"].add(X, X))
    assert private.pytree.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    assert private.parse_schema("f(int x=1) -> ()").arguments[0].default_value == 1
    assert private.demangle("_Z1fi") == "f(int)"
    for name in private.FLASH_FORWARD, private.FLASH_BACKWARD:
        assert "cum_seq_q" in str(getattr(torch.ops.aten, name).default._schema)
    assert "attn_bias" in str(private.efficient_attention.default._schema)
    assert callable(getattr(varlen, private.VARLEN_PREFERS_CUDNN))
    with pytest.raises(RuntimeError, match="our words"):
        private.assert_async(torch.tensor(False), "our words")
    with pytest.raises(RuntimeError, match="immutable"):
        private.immutable_zeros([1]).add_(1)
    x = X.clone()
    private.increment_version([x])
    assert private.version_of(x) == 1


@pytest.mark.gpu
def test_devices_and_streams():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(private.current_device()) == stream.cuda_stream
        private.spin(10**8)
        assert not stream.query()
    assert private.restore_device(private.exchange_device(0)) == 0


def test_modes_and_transforms():
    def state():
        return {
            "dispatch": private.dispatch_mode_count() and private.dispatch_modes(),
            "function": private.function_mode_count() and private.function_modes(),
            "autocast": private.is_any_autocast_on(),
            "tangents": private.has_tangents(),
            "hooks": private.has_saved_tensors_hooks(),
            "profiler": private.is_profiling(),
        }

    contexts = {
        "dispatch": private.TorchDispatchMode(),
        "function": torch.overrides.BaseTorchFunctionMode(),
        "autocast": torch.autocast("cpu"),
        "tangents": forward_ad.dual_level(),
        "hooks": torch.autograd.graph.save_on_cpu(),
        "profiler": torch.autograd.profiler.profile(),
    }
    for name, context in contexts.items():
        with context:
            assert [key for key, value in state().items() if value] == [name]
    with contexts["function"]:
        assert private.are_function_modes_on()
        with private.without_subclasses():
            assert private.are_function_modes_on()
        with private.without_overrides():
            assert not private.are_function_modes_on()

    seen = []

    def look(x):
        seen.append(
            (private.is_transforming(), private.is_transformed(x), private.is_jit_tracing())
        )
        return x + 1

    look(X), torch.vmap(look)(X)
    assert seen == [(False, False, False), (True, True, False)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript.
        torch.jit.trace(look, X, check_trace=False)
        assert seen[-1] == (False, False, True)


def test_selective_checkpointing():
    def policy(*_, **__):
        return False

    modes = create_selective_checkpoint_contexts(policy)
    assert tuple(map(type, modes)) == private.SELECTIVE_MODES and modes[0].policy_fn is policy
    for operator in private.FUSED_ATTENTION:
        assert [x.name for x in operator._schema.arguments[:3]] == ["query", "key", "value"]


def test_autograd():
    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.function_of(type(ctx)))
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.extend([private.backward_pass() >= 0, private.node_number(private.running_node())])
            return grad

    seen, number = [], private.next_node_number()
    Look.apply(X.clone().requires_grad_()).sum().backward()
    assert seen == [Look, True, number]
    assert private.bare_apply(Look)(X.clone().requires_grad_()).grad_fn.name() == "LookBackward"
    assert (private.backward_pass(), private.running_node()) == (-1, None)


def test_the_compiler():
    @private.constant_when_compiled
    def asked():
        return private.has_tracing_context()

    def hidden():
        return torch.compiler.is_dynamo_compiling()

    def broken(x):
        private.graph_break("our words")
        return x

    assert torch.compile(lambda x: x + asked(), fullgraph=True, backend="eager")(X).eq(2).all()
    assert private.is_compiler_loaded() and not asked()
    assert torch.compile(hidden, backend="eager")()
    torch.compiler.reset()
    private.never_compile(hidden)
    assert not torch.compile(hidden, backend="eager")()
    with pytest.raises(Exception, match="our words"):
        torch.compile(broken, fullgraph=True, backend="eager")(X)
    assert private.activation_memory_budget() == 1
    assert torch.ops.aten.softplus.default in private.decompositions()
