import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import vortex_kernels as vk

SOURCE = """
__global__ void scale(float* out, const float* in, float lambda, int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < n) out[i] = in[i] * lambda;
}

__global__ void add(vortex::View<float, 2> sum, vortex::OptionalView<const float, 2> extra,
                    bool twice) {
  sum(blockIdx.x, blockIdx.y) += (extra.data ? extra(blockIdx.x, blockIdx.y) : 1) * (1 + twice);
}

VORTEX_ENTRY cudaError_t clear(float* out, int count, cudaStream_t stream) {
  return cudaMemsetAsync(out, 0, count * sizeof(float), stream);
}

__global__ void reads_only(const float* in) {}
struct Pair { int a, b; };
__global__ void takes_struct(float* out, Pair pair) {}
"""


@pytest.fixture
def module():
    return vk.Template(SOURCE, name="ops").specialize()


def layer(module):
    scale, add, clear = (each.custom_op() for each in (module.scale, module.add, module.clear))

    def forward(x):
        out = torch.empty_like(x)
        scale(out, x.sin(), 2.0, x.numel(), grid=(x.numel() + 63) // 64, block=64)
        add(out.T, x.T, True, grid=(x.shape[1], x.shape[0]), block=1)
        add(out, None, False, grid=x.shape, block=1)
        clear(out, 3)
        return out.cos()

    return forward


def expected(x):
    out = 2 * x.double().sin() + 2 * x + 1
    out.view(-1)[:3] = 0
    return out.cos().float()


def test_the_schema_follows_the_signature(module):
    def signature(function):
        return "(" + str(function.custom_op().op._schema).partition("(")[2]

    assert signature(module.add) == (
        "(Tensor(a0!) arg0, Tensor? arg1, bool arg2, SymInt[] grid, SymInt[] block, "
        "SymInt shared_bytes) -> ()"
    )
    assert signature(module.clear) == "(Tensor(a0!) arg0, SymInt arg1) -> ()"


def test_the_same_code_is_one_operator_and_other_code_another(module):
    op = module.scale.custom_op()
    assert copy.deepcopy(op) is op
    assert vk.Template(SOURCE, name="ops").specialize().scale.custom_op().op is op.op
    edited = vk.Template(SOURCE.replace("* lambda", "/ lambda"), name="ops").specialize()
    assert edited.scale.custom_op().op is not op.op


def test_refusals(module):
    with pytest.raises(vk.UnsupportedInput, match=r"reads_only\(in\) writes no tensor"):
        module.reads_only.custom_op()
    with pytest.raises(vk.UnsupportedInput, match="pair is a struct"):
        module.takes_struct.custom_op()
    with pytest.raises(vk.UnsupportedInput, match="out is on cpu"):
        module.clear.custom_op().op(torch.zeros(3), 3)


def test_tracing_keeps_every_launch(module):
    graph = make_fx(layer(module), tracing_mode="symbolic")(torch.zeros(4, 5)).graph
    assert sum("vortex_kernels" in str(node.target) for node in graph.nodes) == 4


def test_torch_compile_makes_one_graph_of_it(module):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return lambda *inputs: [None]

    torch.compile(layer(module), backend=record, fullgraph=True, dynamic=True)(torch.zeros(4, 5))
    assert [code.count("torch.ops.vortex_kernels.") for code in graphs] == [4]


@pytest.mark.gpu
def test_opcheck(module):
    out, x = torch.randn(2, 100, device="cuda").unbind()
    arguments = out.clone(), x.clone(), 2.0, 100, [2], [64], 0
    assert set(torch.library.opcheck(module.scale.custom_op().op, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eager", "inductor", "reduce-overhead"])
def test_results(module, how):
    forward = layer(module)
    if how != "eager":
        mode = None if how == "inductor" else how
        forward = torch.compile(forward, fullgraph=True, dynamic=how == "inductor", mode=mode)
    for rows in (7, 30, 9) if how == "inductor" else (7, 7, 7, 7):
        x = torch.randn(rows, 11, device="cuda")
        torch.testing.assert_close(forward(x), expected(x))
