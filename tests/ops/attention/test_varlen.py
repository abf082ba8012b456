import math

import pytest
import torch
import torch.nn.functional as F

import vortex_kernels as vk
from tests.ops.attention import derivatives
from tests.ops.attention.oracle import check_packed, error, offsets
from tests.ops.attention.packing import LENGTHS, packed_qkv
from tests.support import run_python, same_bits

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.fixture
def device(every_path):
    return every_path


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.halved
def test_sequences(device, lengths, causal):
    queries, keys = LENGTHS[lengths]
    check_packed(*packed_qkv(device, sum(queries), sum(keys)), queries, keys, causal=causal)


@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (192, 128), (80, 80), (30, 30)])
@pytest.mark.halved
def test_widths(device, dim, value_dim):
    queries, keys = LENGTHS["mixed"]
    qkv = packed_qkv(device, sum(queries), sum(keys), dim=dim, value_dim=value_dim)
    check_packed(*qkv, queries, keys, causal=True)


@pytest.mark.parametrize("lengths", ["queries and keys differ", "decode"])
@pytest.mark.halved
def test_all_options_together(device, lengths):
    queries, keys = LENGTHS[lengths]
    check_packed(
        *packed_qkv(device, sum(queries), sum(keys)),
        queries,
        keys,
        window=(max(keys) // 2, 20),
        softcap=10.0,
        sinks=torch.randn(4, device=device),
        mask=torch.rand(len(keys), 4, max(queries), max(keys), device=device) > 0.3,
    )


def test_slices_of_a_fused_projection(device):
    lengths = [100, 333]
    q, k, v = torch.randn(433, 3, 4, 64, device=device).bfloat16().unbind(1)
    check_packed(q, k, v, lengths, lengths, causal=True)


def test_nan_in_one_sequence_stays_there(device):
    lengths = [70, 50, 200]
    q, k, v = packed_qkv(device, 320, 320)
    expected, _ = check_packed(q, k, v, lengths, lengths)
    for tensor in (q, k, v):
        tensor[70:120] = math.nan
    starts = offsets(lengths, device)
    out = vk.attention_varlen(q, k, v, starts, starts, 200, 200)
    assert same_bits(out[:70], expected[:70])
    assert same_bits(out[120:], expected[120:])


@pytest.mark.parametrize("lengths", ["mixed", "decode"])
def test_rows_after_the_last_sequence_are_zero(device, lengths):
    queries, keys = LENGTHS[lengths]
    out, lse = check_packed(*packed_qkv(device, sum(queries) + 70, sum(keys) + 9), queries, keys)
    assert (out[-70:] == 0).all()
    assert (lse[-70:] == -math.inf).all()


@pytest.mark.parametrize(
    ("lengths", "precision"), [("mixed", "exact"), ("decode", "exact"), ("mixed", "int8")]
)
def test_offsets_may_start_past_0(device, lengths, precision):
    """The tokens before them hold NaN, and get zeros, in their gradients too."""
    sides, firsts = LENGTHS[lengths], (200, 333, 333)
    qkv = packed_qkv(device, *map(sum, sides))
    later = [F.pad(x, (0, 0, 0, 0, n, 0), value=math.nan) for x, n in zip(qkv, firsts, strict=True)]
    starts = [offsets(each, device) + n for each, n in zip(sides, firsts, strict=False)]

    def attend(*qkv):
        return vk.attention_varlen(*qkv, *starts, *map(max, sides), precision=precision)

    def truth(*qkv):
        return derivatives.exact_packed(*qkv, *sides)

    out = attend(*later)
    assert (out[:200] == 0).all()
    assert error(out[200:], truth(*qkv)[0]) < (0.004 if precision == "exact" else 0.05)
    if precision == "exact":
        seed = torch.randn_like(out)
        found = list(zip(derivatives.gradients(attend, later, [seed]), firsts, strict=True))
        assert all((x[:n] == 0).all() for x, n in found)
        expected = derivatives.in_float64(truth, qkv, [seed[200:]])
        derivatives.assert_close([x[n:] for x, n in found], expected, qkv)


def test_no_sequences(device):
    none = offsets([], device)
    assert vk.attention_varlen(*packed_qkv(device, 0, 0), none, none, 0, 0).shape == (0, 4, 64)


@pytest.mark.parametrize("stated", [0, 1, 10**6])
def test_int64_offsets_and_a_wrong_maximum_give_the_right_result(device, stated):
    lengths = [300, 20]
    q, k, v = packed_qkv(device, 320, 320)
    starts = offsets(lengths, device, torch.int64)
    out = vk.attention_varlen(q, k, v, starts, starts, stated, stated)
    torch.testing.assert_close(
        out, check_packed(q, k, v, lengths, lengths)[0], atol=8e-3, rtol=8e-3
    )


@pytest.mark.usefixtures("each_kernel")
def test_graph_replay_sees_new_lengths():
    """Capture also proves that nothing synchronises with the host."""
    q, k, v = packed_qkv("cuda", 1000, 1000)
    starts = offsets([500, 250, 250], "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = vk.attention_varlen(q, k, v, starts, starts, 500, 500, causal=True)
    lengths = [3, 497, 500]
    starts.copy_(offsets(lengths, "cuda"))
    graph.replay()
    assert same_bits(out, check_packed(q, k, v, lengths, lengths, causal=True)[0])


@pytest.mark.parametrize("bad", [[0, 90, 40, 100], [0, 50, 60, 101], [-5, 50, 60, 100]], ids=str)
def test_the_reference_refuses_bad_offsets(bad):
    good = offsets([50, 10, 40], "cpu")
    with pytest.raises(vk.UnsupportedInput, match="cu_seqlens_k must rise"):
        vk.attention_varlen(*packed_qkv("cpu", 100, 100), good, torch.tensor(bad), 50, 50)


@pytest.mark.gpu
def test_bad_offsets_stop_the_device():
    script = """
import torch, vortex_kernels as vk
q = torch.randn(100, 2, 64, device="cuda").bfloat16()
good, bad = (torch.tensor(x, device="cuda").int() for x in ([0, 50, 100], [0, 50, 101]))
vk.attention_varlen(q, q, q, good, bad, 100, 100).sum().item()
"""
    done = run_python("-c", script, check=False)
    assert done.returncode != 0
    assert "cu_seqlens_k must rise" in done.stderr + done.stdout
