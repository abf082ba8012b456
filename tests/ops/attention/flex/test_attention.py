"""flex_attention against float64, forward and backward."""

import functools
import math

import pytest
import torch
from torch.nn.attention import flex_attention as torchs

import vortex_kernels as vk
from tests.ops.attention.derivatives import assert_close, gradients, in_float64, seed_for
from tests.ops.attention.flex import variants
from tests.ops.attention.flex.variants import alibi, capped, causal, check, check_gradients
from tests.ops.attention.oracle import FP32_ERROR, error, exact, random_qkv
from tests.support import run_python, same_bits

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def in_documents(q, k, block_size=128, mean=150):
    ids = variants.document_ids(len(q), max(q.shape[2], k.shape[2]), mean, q.device)
    sizes = len(q), None, q.shape[2], k.shape[2]
    return torchs.create_block_mask(variants.documents(ids), *sizes, q.device, block_size)


def at_random(q, k, block_size, mask_mod=None):
    """Lists in any order, which say more than the function does."""
    shape = *q.shape[:2], -(-q.shape[2] // block_size[0]), -(-k.shape[2] // block_size[1])
    order = torch.rand(shape, device=q.device).argsort(3).int()
    counts = torch.randint(shape[3] // 2 + 1, (2, *shape[:3]), device=q.device).int()
    return torchs.BlockMask.from_kv_blocks(
        counts[0], order, counts[1], order.flip(3), block_size, mask_mod, (q.shape[2], k.shape[2])
    )


@pytest.mark.parametrize(("queries", "keys"), [(333, 333), (1, 700), (5, 3000), (600, 70)])
@pytest.mark.halved
def test_both_functions_at_any_lengths(every_path, queries, keys):
    q, k, v = random_qkv(every_path, 2, 4, 2, queries, keys, 128)
    check(q, k, v, alibi, at_random(q, k, (128, 128), lambda b, h, i, j: (i + j + h) % 3 > 0))


@pytest.mark.parametrize("block_size", [(64, 64), (256, 128), (100, 24)], ids=str)
def test_any_block_size(device, block_size):
    qkv = random_qkv(device, 2, 4, 2, 400, 520)
    block_mask = at_random(*qkv[:2], block_size, causal)
    check(*qkv, None, block_mask)
    check_gradients(qkv, block_mask=block_mask)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 64, 40])
@pytest.mark.parametrize("mask_mod", [None, causal], ids=["lists alone", "causal"])
def test_each_row_of_64_follows_its_own_blocks(each_kernel, pretend, dim, mask_mod):
    pretend(multiprocessors=3)
    qkv = q, k, v = random_qkv(each_kernel, 2, 4, 2, 900, 2300, dim)
    block_mask = at_random(q, k, (64, 64), mask_mod)
    check(*qkv, None, block_mask)
    check_gradients(qkv, block_mask=block_mask)
    out = vk.flex_attention(*qkv, None, block_mask, enable_gqa=True, precision="int8")
    assert error(out, exact(q, k, v, mask=variants.shown_by(block_mask, q, k))[0]) < 0.05


@pytest.mark.hopper
def test_both_passes_skip_what_a_row_of_64_does_not_see():
    """The first 64 keys are seen by the first 64 queries alone, and NaN spreads no further."""
    q, k, v = random_qkv("cuda", queries=256, dim=128)
    block_mask = vk.create_block_mask(
        lambda b, h, i, j: (i < 64) == (j < 64), None, None, 256, 256, BLOCK_SIZE=64
    )
    v[:, :, :64] = q[:, :, :64] = math.nan
    attend = functools.partial(vk.flex_attention, block_mask=block_mask)
    for x in (attend(q, k, v), *gradients(attend, [q, k, v], [seed_for(q, v)])):
        assert x[:, :, 64:].isfinite().all()


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [
        (128, torch.bfloat16),
        (40, torch.float16),
        (256, torch.bfloat16),
        (512, torch.bfloat16),
        (64, torch.float32),
    ],
)
@pytest.mark.halved
def test_a_function_with_a_slope(device, dim, dtype):
    qkv = random_qkv(device, 2, 4, 2, 333, 333, dim, dtype=dtype)
    block_mask = in_documents(*qkv[:2])
    check(*qkv, capped, block_mask)
    check_gradients(qkv, lambda: capped, block_mask=block_mask)


@pytest.mark.gpu
@pytest.mark.parametrize("given_as", ["lists", "a tensor"])
def test_long_and_uneven_rows_are_taken_in_order_of_their_cost(each_kernel, given_as):
    qkv = q, k, v = random_qkv(each_kernel, 2, 4, 2, 4100, 4200, 128)
    lengths = torch.tensor([200, 700], device=q.device)

    def mask_mod(b, h, i, j):
        return ((i - j).abs() < lengths[b]) & (i // 300 != 4) | (i // 100 == 2) | (j // 50 == 70)

    block_mask = vk.create_block_mask(mask_mod, 2, None, 4100, 4200)
    dense = variants.shown_by(block_mask, q[:, :1], k)

    def attend(q, k, v, *_, **__):
        return vk.attention(q, k, v, mask=dense, return_lse=True)

    attend = vk.flex_attention if given_as == "lists" else attend
    out, _ = attend(q, k, v, None, block_mask, enable_gqa=True, return_lse=True)
    assert error(out, exact(q, k, v, mask=dense)[0]) < 0.004
    check_gradients(qkv, block_mask=block_mask, attend=attend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "precision", "bound"),
    [
        (torch.bfloat16, "exact", 0.004),
        (torch.bfloat16, "int8", 0.05),
        (torch.float32, "exact", FP32_ERROR),
    ],
    ids=["bf16", "int8", "fp32"],
)
def test_sorted_tiles_that_see_no_key_get_zeros(each_kernel, dtype, precision, bound):
    q, k, v = random_qkv(each_kernel, 1, 2, 1, 4100, 4200, 128, dtype=dtype)
    rows, keys = torch.arange(4100, device=q.device)[:, None], torch.arange(4200, device=q.device)
    mask = (rows // 1000 != 1) & (keys >= rows % 3000)
    out = vk.attention(q, k, v, mask=mask, precision=precision)
    assert error(out, exact(q, k, v, mask=mask)[0]) < bound
    assert (out[:, :, 1000:2000] == 0).all()


def learned_bias(table, gain, shift, per_key):
    def score_mod(score, b, h, q, k):
        return score * gain[h] + table[h, (q - k).clamp(-20, 20)] + per_key[b, k] * shift

    return score_mod


@pytest.mark.parametrize(("dim", "deterministic"), [(64, False), (64, True), (320, False)])
def test_captured_tensors_get_gradients(device, dim, deterministic, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    qkv = random_qkv(device, 2, 4, 2, 200, 333, dim)
    table, per_key = (torch.randn(shape, device=device) for shape in ((41, 4), (2, 333)))
    gain, shift = torch.rand(4, device=device) + 0.5, torch.tensor(0.7, device=device)
    learned = table.T, gain, shift, per_key.bfloat16()
    check_gradients(qkv, learned_bias, learned, in_documents(*qkv[:2]))


@pytest.mark.parametrize("entries", [65, 2**20], ids=["in copies", "too large for copies"])
def test_a_table_that_is_read_in_any_pattern(device, entries):
    def made(table):
        return lambda score, b, h, i, j: score + table[h, (i * j + 3 * j) % entries]

    check_gradients(
        random_qkv(device, 2, 4, 2, 300), made, [torch.randn(4, entries, device=device)]
    )


def test_a_captured_tensor_alone_may_need_a_gradient(device):
    q, k, v = random_qkv(device)
    drawn = torch.randn(4, device=device)
    weights = [x.requires_grad_() for x in (drawn.double(), drawn)]

    def made(weight):  # What it does to the tensor alone is left to torch and its autograd.
        return lambda score, b, h, i, j: score * weight.sigmoid()[h]

    exact(q, k, v, mask=variants.as_bias(q, k, made(weights[0])))[0].square().sum().backward()
    vk.flex_attention(q, k, v, made(weights[1])).float().square().sum().backward()
    assert error(weights[1].grad, weights[0].grad) < 0.01


def test_no_derivative_is_needed_where_a_key_is_hidden(device):
    qkv = random_qkv(device)
    block_mask = torchs.create_block_mask(lambda b, h, q, k: q > k, 1, 1, 200, 200, device)
    leaves = [x.requires_grad_() for x in qkv]
    vk.flex_attention(
        *leaves, lambda s, b, h, q, k: s / (q - k).sqrt(), block_mask
    ).sum().backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in leaves)


def test_a_row_that_a_large_bias_covers(device):
    def score_mod(score, b, h, q, k):
        return torch.where(q % 7 == 0, -1e9, score)

    q, k, v = random_qkv(device)
    v.requires_grad_()
    vk.flex_attention(q, k, v, score_mod).sum().backward()
    assert abs(v.grad.float().mean() - 1) < 0.01  # Each row's weights add up to 1.


def spoiled_rows(out):
    assert (out.isnan().any(3) == out.isnan().all(3)).all()
    return out[0, 0, :, 0].isnan().nonzero().flatten().tolist()


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_table_that_is_too_short_spoils_the_rows_that_see_past_it(device, precision):
    qkv, table = random_qkv(device, queries=300), torch.randn(150, device=device)
    attend = functools.partial(vk.flex_attention, *qkv, precision=precision)
    mask_of = functools.partial(vk.create_block_mask, B=None, H=None, Q_LEN=300, KV_LEN=300)
    out = attend(lambda s, b, h, i, j: s + table[j], mask_of(causal, device=device))
    assert spoiled_rows(out) == list(range(150, 300))
    shown = mask_of(lambda b, h, i, j: (i >= j) & (table[j] < 9), device=device)
    assert spoiled_rows(attend(None, shown)) == list(range(150, 300))


def test_an_integer_divided_by_zero_spoils_its_row(each_kernel):
    qkv = random_qkv(each_kernel)
    out = vk.flex_attention(*qkv, lambda s, b, h, i, j: s + j // (i - 7) % 3)
    assert spoiled_rows(out) == [7]


def test_a_bad_index_that_is_discarded_is_harmless(device):
    """So are those of a tile's padding, past the end of the sequence."""
    qkv, table = random_qkv(device, queries=150), torch.randn(100, device=device)
    ids = variants.document_ids(2, 150, 60, device)
    block_mask = vk.create_block_mask(
        lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j < 100), 2, None, 150, 150, device
    )

    def made(table):  # The oracle, which gives whole tensors, needs its indices in range.
        return lambda s, b, h, i, j: s * table[j.clamp(max=99) if s.dim() else j]

    check(*qkv, made(table), block_mask)
    seeds = [seed_for(qkv[0], qkv[2])]
    found = gradients(
        lambda *x: vk.flex_attention(*x[:3], made(x[3]), block_mask), [*qkv, table], seeds
    )
    expected = in_float64(
        lambda *x: exact(*x[:3], mask=variants.as_bias(*x[:2], made(x[3]), block_mask)),
        [*qkv, table],
        seeds,
    )
    assert_close(found, expected, [*qkv, table])


@pytest.mark.parametrize("v_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_casts_the_inputs_as_torchs_does(device, v_dtype):
    q, k, v = random_qkv(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = vk.flex_attention(q, k, v.to(v_dtype), capped)
    assert same_bits(out, vk.flex_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), capped))


def test_hidden_blocks_are_never_read(each_kernel):
    q, k, v = random_qkv(each_kernel, queries=512)
    block_mask = vk.create_block_mask(lambda b, h, i, j: j // 128 != 2, None, None, 512, 512)
    clean = check(q, k, v, None, block_mask)
    k[:, :, 256:384] = v[:, :, 256:384] = math.nan
    assert same_bits(vk.flex_attention(q, k, v, None, block_mask), clean)


@pytest.mark.parametrize("score_mod", [None, capped], ids=["mask", "both"])
def test_in_8_bits_hidden_keys_do_not_spoil_the_scales(every_path, score_mod):
    q, k, v = random_qkv(every_path, 2, 4, 2, 400, 600, 128)
    k += 1
    block_mask = torchs.create_block_mask(
        lambda b, h, i, j: (j % 50 != h // 2) & (j < i + 100), None, 4, 400, 600, q.device
    )
    expected, expected_lse = exact(q, k, v, mask=variants.as_bias(q, k, score_mod, block_mask))
    k[:, 0, ::50] = v[:, 1, 1::50] = k[:, :, 499:] = 1e4
    out, lse = vk.flex_attention(
        q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True, precision="int8"
    )
    assert error(out, expected) < 0.05
    assert (lse - expected_lse).abs().max() < 0.1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_gives_what_torchs_does(device):
    q, k, v = random_qkv(device, 2, 4, 2, 150, 200, dtype=torch.float32)
    k, v = k[:1], v[:1]
    arguments = q, k, v, alibi, in_documents(q, k), 0.3, True
    request = torchs.AuxRequest(lse=True)
    theirs = torchs.flex_attention(*arguments)
    ours, aux = vk.flex_attention(*arguments, return_aux=request)
    assert error(ours, theirs.double()) < 1e-4
    assert same_bits(aux.lse, vk.flex_attention(*arguments, True)[1])


def test_no_queries_and_no_keys(device):
    for queries, keys in ((0, 50), (50, 0)):
        leaves = [x.requires_grad_() for x in random_qkv(device, queries=queries, keys=keys)]
        out = vk.flex_attention(*leaves, alibi)
        out.sum().backward()
        assert out.shape == leaves[0].shape
        assert not out.any() and not any(x.grad.any() for x in leaves)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_tensors_and_the_lists():
    q, k, v = random_qkv("cuda", 2, 4, 2, 333, 333, 128)
    ids = variants.document_ids(2, 333, 100, "cuda")

    def step():
        block_mask = vk.create_block_mask(variants.documents(ids), 2, None, 333, 333)
        return vk.flex_attention(q, k, v, capped, block_mask, enable_gqa=True)

    first = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    ids.copy_(variants.document_ids(2, 333, 30, "cuda"))
    graph.replay()
    assert same_bits(out, step()) and not same_bits(out, first)


@pytest.mark.gpu
def test_a_list_that_is_out_of_range_stops_the_device():
    script = """
import torch, vortex_kernels as vk
q = torch.randn(1, 1, 256, 64, device="cuda").bfloat16()
block_mask = vk.create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256)
block_mask.kv_indices[0, 0, 0, 0] = 7
vk.flex_attention(q, q, q, None, block_mask).cpu()
"""
    done = run_python("-c", script, check=False)
    assert done.returncode and "block_mask lists a block out of range" in done.stdout + done.stderr
