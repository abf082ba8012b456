"""The 8-bit scheme against float64, and the kernel against the PyTorch model of that scheme."""

import math
import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import draws, layouts, packing
from tests.ops.attention.oracle import error, exact, offsets, random_qkv
from tests.ops.attention.problems import problem_of
from tests.ops.attention.rounding import RANDOM_NORMAL_ERROR, has_fp8_values
from tests.support import needs_gpu_memory, same_bits
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.keys.packed import Packed
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.planning.selection.choice import choose
from vortex_kernels.ops.attention.reference import forward


@pytest.fixture
def device(every_path, poisoned_outputs):
    return every_path


def int8(q, k, v, **options):
    return vk.attention(q, k, v, precision="int8", **options)


def model(inputs, keys=BATCHED, **options):
    """The PyTorch model, on whichever device the inputs are."""
    options = Request(precision="int8", return_lse=True, **options).check(inputs.q.shape[-1])
    return forward.in_pytorch(inputs, keys, options, has_fp8_values(inputs.q, inputs.v))


def assert_follows_model(result, modelled):
    """They differ only where a value lies on the edge between two roundings."""
    assert result[0].isfinite().all()
    assert error(result[0], modelled[0].double()) < 0.01
    torch.testing.assert_close(result[1], modelled[1], atol=0.1, rtol=1e-5)


def check(q, k, v, bound=0.05, lse_bound=0.2, mask=None, sinks=None, static=False, **options):
    before = [x.clone() for x in (q, k, v)]
    tensors = {"mask": mask, "sinks": sinks}
    out, lse = int8(q, k, v, return_lse=True, static=static, **tensors, **options)
    expected, expected_lse = exact(q, k, v, **tensors, **options)
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert error(out, expected) <= bound
    torch.testing.assert_close(lse.double(), expected_lse, atol=lse_bound, rtol=1e-5)
    if q.is_cuda:
        assert_follows_model((out, lse), model(Tensors(q, k, v, mask, sinks), **options))
        assert same_bits(int8(q, k, v, static=static, **tensors, **options), out)
        assert all(map(same_bits, (q, k, v), before))
    return out, lse


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.halved
@pytest.mark.large
def test_error_on_random_inputs_does_not_grow_with_length(device, dim):
    errors = []
    for keys in (1024, 16384, 131072):
        q, k, v = random_qkv(
            device, 1, 4 if device == "cuda" else 1, queries=256, keys=keys, dim=dim
        )
        errors.append(error(int8(q, k, v), exact(q, k, v)[0]))
    assert min(errors) > (0.02 if has_fp8_values(q, v) else 0.008)  # It really is the 8-bit path.
    assert max(errors) <= RANDOM_NORMAL_ERROR
    assert errors[-1] < 1.1 * errors[0]


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        (8, 8),
        (40, 40),
        (61, 59),
        (72, 72),
        (96, 96),
        (128, 128),
        (160, 160),
        (192, 128),
        (256, 256),
    ],
)
@pytest.mark.halved
def test_head_dims(device, dim, value_dim):
    dtype = torch.float16 if dim in (72, 128) else torch.bfloat16
    qkv = random_qkv(device, 2, 4, 2, 300, 420, dim, value_dim, dtype)
    check(*qkv, causal=True)


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.halved
def test_lengths_and_causal_alignment(device, causal):
    for queries, keys in [(2, 5), (5, 2), (1, 5), (129, 700), (700, 129), (256, 256), (1, 9000)]:
        check(*random_qkv(device, 3, 8, 2, queries, keys), causal=causal)


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 1, 442), (2, 4, 300, 442), (300, 1)], ids=str)
@pytest.mark.halved
def test_masks(device, kind, shape):
    mask = torch.rand(shape, device=device) > 0.3
    mask[..., 256:] = False
    if kind != torch.bool:
        mask = torch.randn(shape, device=device).masked_fill(~mask, -math.inf).to(kind)
    check(*random_qkv(device, kv_heads=2, queries=300, keys=442, dim=128), mask=mask)


@pytest.mark.parametrize("option", ["window", "softcap", "sinks", "static"])
@pytest.mark.halved
def test_options_with_an_offset_in_the_keys(device, option):
    q, k, v = random_qkv(device, queries=500, keys=900)
    value = {
        "window": (150, 20),
        "softcap": 6.0,
        "sinks": torch.tensor([-math.inf, 0, 6, 9], device=device),
        "static": True,
    }[option]
    check(q, k + 3, v, **{option: value})


def test_the_lse_is_right_for_merging(device):
    q, k, v = random_qkv(device, queries=200, keys=2000)
    k[:, :, 700:] += 0.25  # The parts then take different means from their keys.
    k += 5
    parts = [
        int8(q, k[:, :, s], v[:, :, s], return_lse=True) for s in (slice(700), slice(700, None))
    ]
    out, lse = vk.merge_attention(*zip(*parts, strict=True))
    expected, expected_lse = exact(q, k, v)
    assert error(out, expected) <= RANDOM_NORMAL_ERROR
    assert (lse - expected_lse).abs().mean() < 0.005


@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_padding_enters_no_scale_or_mean(device, length):
    q, k, v = random_qkv(device, queries=length)
    q, k = q / 8 + 4, k / 8 - 4
    assert (q.float() @ k.float().mT / 8).max() < -90
    check(q, k, v)


def test_an_empty_row_is_zero_and_the_minimum_is_a_bias(device):
    q, k, v = random_qkv(device, keys=441)
    mask = torch.zeros(200, 441, device=device)
    mask[:, :128], mask[77] = torch.finfo(mask.dtype).min, -math.inf
    out, lse = check(q, k, v, mask=mask)
    assert (out[:, :, 77] == 0).all()
    assert (lse[:, :, 77] == -math.inf).all()
    mask[5] = torch.finfo(mask.dtype).min
    assert error(int8(q, k, v, mask=mask)[:, :, 5], v.double().mean(2)) < 0.05


def test_nan_is_never_lost(device):
    for poisoned in range(3):
        qkv = random_qkv(device, queries=128, keys=500)
        qkv[poisoned][1, 2, 5, 3] = math.nan
        out = int8(*qkv)
        reached = out[1, 2, 5] if poisoned == 0 else out[1, 2, :, 3]
        assert reached.isnan().all()
        assert out.isnan().sum() == (64 if poisoned == 0 else out[1, 2].isnan().sum())


@pytest.mark.parametrize(
    "case", ["zero q", "constant k", "zero channel", "zero v", "one key", "no keys"]
)
def test_no_scale_divides_by_zero(device, case):
    q, k, v = random_qkv(device, keys={"one key": 1, "no keys": 0}.get(case, 300))
    if case == "zero q":
        q.zero_()
    if case == "constant k":
        k[:] = k[:, :, :1].clone()
    if case in ("zero channel", "zero v"):
        v[..., : 1 if case == "zero channel" else None] = 0
    check(q, k, v)


@pytest.mark.parametrize("scale", [0, -0.125, 1e-38, 1e-6, 1e-4, 1e-3, 0.01])
@pytest.mark.halved
def test_flat_scores_and_any_sign_of_scale(device, scale):
    check(*random_qkv(device, queries=300, keys=1000), scale=scale, causal=True)


@pytest.mark.parametrize("size", [1e2, 3e4])
def test_huge_scores_pick_their_key(device, size):
    _, k, v = random_qkv(device, keys=500)
    chosen = torch.randperm(500, device=device)[:200]
    k = torch.nn.functional.normalize(k.float(), dim=-1).bfloat16() * size
    assert error(int8(k[:, :, chosen], k, v), v[:, :, chosen].double()) < 0.03


def test_large_values(device):
    q, k, v = random_qkv(device, keys=2000)
    check(q / 100, k, v + 1000, bound=0.01)
    check(q * 2**18, k / 2**18, v * 1e6)


@pytest.mark.parametrize(("start", "stop"), [(-20, 20), (20, -20)])
def test_scores_that_drift_along_the_keys(device, start, stop):
    q, k, v = random_qkv(device, keys=3000)
    q[..., 0] = 8
    k[..., 0] = torch.linspace(start, stop, 3000, device=device)
    check(q, k, v, bound=0.1)


def test_error_does_not_grow_with_an_offset_in_the_keys(device):
    q, k, v = random_qkv(device, keys=1000, dtype=torch.float16)
    k[..., :3] *= 50
    q[..., :3] /= 50
    offset = torch.randn(64, device=device).half()
    shifted = [k + size * offset for size in (0, 10, 300)]
    errors = [error(check(q, each, v, bound=0.06)[0], exact(q, each, v)[0]) for each in shifted]
    assert max(errors) < 1.05 * errors[0]


@pytest.mark.parametrize("keys", [1024, 131072])
def test_flat_scores_over_values_with_a_mean(device, keys):
    q, k, v = random_qkv(device, 1, 1, queries=64, keys=keys)
    q, v = q / 16, v + 3
    assert error(int8(q, k, v), exact(q, k, v)[0]) < 0.004


@pytest.mark.parametrize("mean", [0, 1])
def test_the_tail_behind_a_sink_key_is_kept(device, mean):
    q, k, v = random_qkv(device, 1, 2, queries=128, keys=32769, dim=128)
    q[..., 0], k[..., 0], k[:, :, 0] = 128**0.5, 0, 0
    k[:, :, 0, 0], v = 12, v + mean
    if mean:
        v[:, :, 0] = 0  # Then the output is the tail alone.
    assert error(int8(q, k, v), exact(q, k, v)[0]) <= 0.06


@pytest.mark.parametrize("by", ["padding", "additive padding", "2-D mask", "top-left causal"])
@pytest.mark.halved
def test_garbage_in_hidden_keys_spoils_no_scale(device, by):
    q, k, v = random_qkv(device, queries=333, keys=500)
    shown = torch.arange(500, device=device) < 333
    options = {
        "padding": {"mask": shown},
        "additive padding": {
            "mask": torch.zeros(500, device=device).masked_fill(~shown, -math.inf)
        },
        "2-D mask": {"mask": shown.expand(2, 4, 333, 500).tril()},
        "top-left causal": {"causal": "top_left"},
    }[by]
    expected, _ = check(q, k + 10, v, **options)
    k += 10
    k[:, :, 333:], v[:, :, 333:] = 3e38, math.nan
    assert same_bits(int8(q, k, v, **options), expected)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_any_layout(device, layout):
    check(*layouts.LAYOUTS[layout](*random_qkv(device)), causal=True)


@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["contiguous", "tokens outermost"])
@pytest.mark.parametrize("options", [{}, {"static": True, "softcap": 9.0}], ids=str)
def test_a_last_wave_with_a_launch_of_its_own(force_tiles, poisoned_outputs, layout, options):
    force_tiles(0, multiprocessors=12)
    q, k, v = random_qkv("cuda", 2, 2, 1, queries=6 * 192 + 70, keys=5000, dim=128)
    if layout == "tokens outermost":
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert len(choose(problem_of(q, k, v, exact=False, precision="int8")).configs) == 2
    check(q, k + 2, v, sinks=torch.tensor([7.0, -1], device="cuda"), **options)


def check_packed(q, k, v, queries, keys, mask=None, sinks=None, **options):
    starts, longest = (
        (offsets(queries, q.device), offsets(keys, q.device)),
        (max(queries), max(keys)),
    )
    tensors = {"mask": mask, "sinks": sinks}
    arguments = q, k, v, *starts, *longest
    result = vk.attention_varlen(
        *arguments, precision="int8", return_lse=True, **tensors, **options
    )
    assert error(result[0], vk.attention_varlen(*arguments, **tensors, **options).double()) < 0.05
    assert_follows_model(
        result, model(Tensors(q, k, v, mask, sinks, *starts), Packed(*longest), **options)
    )


@pytest.mark.parametrize("lengths", packing.LENGTHS)
@pytest.mark.halved
def test_packed_sequences(device, lengths):
    queries, keys = packing.LENGTHS[lengths]
    q, k, v = packing.packed_qkv(device, sum(queries) + 3, sum(keys) + 200)
    k[sum(keys) :], v[sum(keys) :] = math.nan, math.nan
    check_packed(q, k, v, queries, keys, causal=True)


def test_packed_sequences_with_a_mask(device):
    queries, keys = packing.LENGTHS["queries and keys differ"]
    mask = torch.rand(len(keys), 1, 1, max(keys), device=device) > 0.3
    qkv = packing.packed_qkv(device, sum(queries), sum(keys), dim=128)
    check_packed(*qkv, queries, keys, mask=mask, window=(400, None))


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("case", range(18))
@pytest.mark.halved
def test_random_combinations(force_tiles, poisoned_outputs, case):
    rng = random.Random(2000 + case)
    force_tiles(case % 3, multiprocessors=rng.choice([3, 132]))
    kv_heads, queries = rng.randint(1, 3), draws.random_length(rng)
    heads, keys = (
        kv_heads * rng.choice([1, 2, 5]),
        draws.random_length(rng) * rng.choice([1, 6]),
    )
    dtype = rng.choice([torch.bfloat16, torch.float16])
    qkv = random_qkv("cuda", 3, heads, kv_heads, queries, keys, *draws.random_widths(rng), dtype)
    check(
        *(draws.scattered(tensor, rng) for tensor in qkv),
        bound=0.06,
        mask=draws.random_mask(rng, (3, heads, queries, keys), dtype, "cuda"),
        **draws.random_options(rng, heads, "cuda"),
    )


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_536)])
def test_batch_or_heads_of_65536(batch, heads):
    needs_gpu_memory(4)
    q, k, v = random_qkv("cuda", batch, heads, queries=3, keys=5)
    assert error(int8(q, k, v), exact(q, k, v)[0]) < RANDOM_NORMAL_ERROR


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_strides_of_2_to_the_30(axis):
    q, k, v, mask = layouts.far_apart(axis)
    check(q, k, v, mask=mask)


@pytest.mark.usefixtures("each_kernel")
def test_side_stream_and_graph_replay():
    q, k, v = random_qkv("cuda", 8, 16, queries=600)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)
        check(q, k.normal_(), v, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = int8(q, k, v, causal=True)
    for size in (1, 50):
        k.normal_(size)
        v.normal_(0, size)
        graph.replay()
        assert same_bits(out, check(q, k, v, causal=True)[0])


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("tokens", [16_384, 163_840])
def test_scratch_is_about_half_of_k_and_v(tokens):
    q, k, v = random_qkv("cuda", 1, 4, queries=tokens, dim=128)
    assert layouts.extra_bytes(lambda: int8(q, k, v)) <= 0.55 * (k.nbytes + v.nbytes)


@pytest.mark.usefixtures("each_kernel")
def test_many_short_sequences_take_no_more_scratch_than_their_inputs():
    lengths = torch.randint(17, (100_000,), device="cuda")
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    q, k, v = qkv = torch.randn(3, int(starts[-1]), 1, 64, device="cuda").bfloat16()

    def attend():
        return vk.attention_varlen(q, k, v, starts, starts, 16, 16, precision="int8")

    assert layouts.extra_bytes(attend) <= qkv.nbytes
    present = torch.arange(16, device="cuda") < lengths[:, None]
    padded = qkv.new_zeros(3, len(lengths), 1, 16, 64)
    padded[:, :, 0][:, present] = qkv[:, :, 0]
    expected = exact(*padded, mask=present[:, None, None])[0][:, 0][present]
    assert ((attend()[:, 0] - expected).norm(dim=1) < 0.2 * expected.norm(dim=1)).all()


@pytest.mark.usefixtures("each_kernel")
def test_each_round_of_packed_sequences_has_its_own_masks():
    qkv = random_qkv("cuda", 600, 2, queries=9)
    mask, starts = torch.rand(600, 1, 9, 9, device="cuda") > 0.5, torch.arange(601).cuda() * 9
    packed = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
    out = vk.attention_varlen(*packed, starts, starts, 9, 9, mask=mask, precision="int8")
    assert error(out, exact(*qkv, mask=mask)[0].transpose(1, 2).flatten(0, 1)) < 0.05


def test_fp32_is_rounded_only_because_8_bits_were_asked_for(device):
    q, k, v = random_qkv(device, dtype=torch.float32)
    out = int8(q, k[:1].expand_as(k), v)
    assert out.dtype == torch.float32
    assert 0.005 < error(out, exact(q, k[:1].expand_as(k), v)[0]) < RANDOM_NORMAL_ERROR
    assert error(vk.attention(q, k, v, precision="auto"), exact(q, k, v)[0]) < 2e-5
