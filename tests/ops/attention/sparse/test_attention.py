"""`sparse_mla` against float64."""

import math
import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error
from tests.ops.attention.sparse.oracle import exact, fp8_pages, listed
from tests.support import run_python, same_bits
from vortex_kernels.ops.attention.planning import sparse_gradients
from vortex_kernels.ops.attention.reference import gathered

SCALE = 0.07
PATHS = "kernel", "kernel-tall", "portable-a100", "portable-rtx-tall"


def draw_choice(draw, tokens, width, dtype, device):
    """Returns a cache, the numbers in it, and indices with holes and repeats."""
    pages, slots, k = (
        draw.randint(1, 4),
        draw.choice([1, 7, 64]),
        draw.choice([0, 1, 5, 70, 600, 2100]),
    )
    indices = torch.randint(-2, pages * slots, (tokens, k), device=device)
    indices = indices.to(draw.choice([torch.int32, torch.int64]))
    indices[draw.randrange(tokens)] = -1
    if draw.random() < 0.4:
        return *fp8_pages(656 if width == 576 else 584, pages, slots, device, dtype), indices
    cache = torch.randn(pages * slots, width, device=device).to(dtype)
    unnamed = torch.ones(len(cache), dtype=torch.bool, device=device)
    unnamed[indices[indices >= 0]] = False
    cache[unnamed] = math.nan
    cache = cache.view(pages, slots, width) if draw.random() < 0.5 else cache
    return cache.requires_grad_(), cache.detach().double().requires_grad_(), indices


@pytest.mark.parametrize(
    ("seed", "path"),
    [
        *((seed, "cpu") for seed in range(40)),
        *(pytest.param(seed, PATHS[seed % 4], marks=pytest.mark.gpu) for seed in range(40)),
    ],
)
def test_random_calls_match_float64(take_path, monkeypatch, seed, path):
    device = take_path(path)
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(gathered, "_NUMBERS_AT_ONCE", draw.choice([1, 2**17, 2**25]))
    tokens, heads, width = draw.randint(2, 9), draw.choice([1, 3, 24, 128]), draw.choice([576, 512])
    dtype = draw.choice([torch.bfloat16, torch.float16])
    q = torch.randn(heads, tokens, width, device=device).to(dtype).transpose(0, 1).requires_grad_()
    choices = [draw_choice(draw, tokens, width, dtype, device) for _ in range(draw.randint(1, 2))]
    most = choices[0][2].shape[1] + 9
    counts = torch.randint(most, (tokens,), device=device) if draw.random() < 0.5 else None
    sinks = torch.randn(heads, device=device, requires_grad=True) if draw.random() < 0.5 else None
    options = {"counts": counts, "sinks": sinks, "extra": choices[1][::2] if choices[1:] else None}
    out, lse = vk.sparse_mla(q, *choices[0][::2], scale=SCALE, return_lse=True, **options)

    q64, sinks64 = (x if x is None else x.detach().double().requires_grad_() for x in (q, sinks))
    each = zip(choices, (counts, None), strict=False)
    lists = [(numbers, listed(indices, own)) for (_, numbers, indices), own in each]
    expected, expected_lse = exact(q64, lists, SCALE, sinks=sinks64)
    step = torch.finfo(dtype).eps
    assert (out.dtype, out.shape) == (dtype, expected.shape) and error(out, expected) < step
    torch.testing.assert_close(lse, expected_lse.float(), atol=1e-4, rtol=1e-5)

    pairs = [(q, q64), (sinks, sinks64), *(choice[:2] for choice in choices)]
    ours, theirs = zip(
        *((x, y) for x, y in pairs if x is not None and x.requires_grad), strict=True
    )
    upstream = torch.randn_like(out), torch.randn_like(lse)
    found = torch.autograd.grad((out, lse), ours, upstream)
    # The kernel takes each row's sum of dO * O from the rounded output, as FlashAttention does.
    rounding = ((out - expected) * upstream[0]).sum(-1).detach() * (path != "cpu")
    through_lse = expected_lse.clamp(min=-1e9) * (upstream[1] - rounding)
    loss = (expected * upstream[0]).sum() + through_lse.sum()
    for x, y in zip(found, torch.autograd.grad(loss, theirs), strict=True):
        assert (x - y).norm() <= step * y.norm() + 1e-4


def small(device, tokens=3):
    q, cache = (torch.randn(*x, 576, device=device).bfloat16() for x in ((tokens, 4), (20,)))
    return {"q": q, "cache": cache, "indices": torch.randint(20, (tokens, 6), device=device)}


def test_an_infinite_sink_takes_all_the_weight_or_none(device):
    sinks = torch.tensor([math.inf, -math.inf, math.inf, -math.inf], device=device)
    given = small(device)
    out = vk.sparse_mla(**given, scale=SCALE, sinks=sinks)
    assert not out[:, ::2].any()
    assert same_bits(out[:, 1::2], vk.sparse_mla(**given, scale=SCALE)[:, 1::2])


def test_no_tokens_and_no_rows(device):
    assert vk.sparse_mla(**small(device, 0), scale=SCALE).shape == (0, 4, 512)
    q, cache, indices = small(device).values()
    out, lse = vk.sparse_mla(q, cache[:0], -1 - indices, scale=SCALE, return_lse=True)
    assert not out.any() and (lse == -math.inf).all()


def test_a_nan_query_spoils_only_the_rows_that_it_chose(device):
    q, cache, indices = small(device).values()
    q[0], indices[0], indices[1:] = math.nan, -1, 7
    indices[0, 3] = 9
    vk.sparse_mla(q, cache.requires_grad_(), indices, scale=SCALE).sum().backward()
    assert cache.grad.isnan().any(1).nonzero().flatten().tolist() == [9]


def test_deterministic_gradients_repeat(device, monkeypatch):
    monkeypatch.setattr(sparse_gradients, "_OWNED_BYTES", 2**20)
    q, cache, indices = small(device, 300).values()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        out = vk.sparse_mla(q, cache.requires_grad_(), indices, scale=SCALE)
    finally:
        torch.use_deterministic_algorithms(False)
    first, second = (torch.autograd.grad(out, cache, out, retain_graph=True)[0] for _ in range(2))
    assert same_bits(first, second)
    unordered = vk.sparse_mla(q, cache, indices, scale=SCALE)
    assert error(first, torch.autograd.grad(unordered, cache, out)[0].double()) < 2**-8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"indices": x["indices"] + 20}, "past the last row"),
        (lambda x: {"indices": x["indices"][:2]}, "indices has 2 tokens, but q has 3"),
        (lambda x: {"indices": x["indices"].float()}, "indices is torch.float32"),
        (lambda x: {"indices": None}, "indices is a NoneType"),
        (lambda x: {"counts": x["indices"][0]}, "counts has 6 tokens"),
        (lambda x: {"cache": x["cache"].half()}, "cache is torch.float16"),
        (lambda x: {"cache": x["cache"][:, :512]}, "the rows of cache have 512"),
        (lambda x: {"cache": x["cache"][None].byte()}, "656 or 584"),
        (lambda x: {"cache": torch.zeros(2, 8, 656).byte()[:, ::2]}, "contiguous pages"),
        (lambda x: {"extra": x["cache"]}, r"accepted: \(cache, indices\)"),
        (lambda x: {"extra": (x["cache"], None)}, r"extra\[1\] is a NoneType"),
        (lambda x: {"sinks": torch.zeros(5)}, "sinks is"),
        (lambda x: {"value_dim": 577}, "value_dim is 577"),
        (lambda x: {"scale": None}, "scale is None"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = small("cpu") | {"scale": SCALE}
    vk.sparse_mla(**given)  # A plan for the good call must not let the bad one through.
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.sparse_mla(**given | change(given))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("sparse_mla(q, q[0], indices + 3, scale=1)", "past the last row"),
        ("select_keys(x, x, x[..., 0], 1, page_table=indices + 1)", "page_table must"),
        ("select_keys(x, x[0], x[..., 0], 1, ends=indices[0] + 4)", "ends must"),
    ],
)
def test_bad_indices_stop_the_device(call, message):
    script = f"""
import torch, vortex_kernels as vk
q, indices = torch.randn(2, 4, 576).cuda().bfloat16(), torch.eye(2).cuda().int()
x = q[..., :128]
vk.{call}
torch.cuda.synchronize()
"""
    done = run_python("-c", script, check=False)
    assert "device-side assert" in done.stderr and message in done.stdout + done.stderr


@pytest.mark.parametrize(("size", "width"), [(656, 576), (584, 512)])
def test_appended_fp8_rows_read_back(size, width):
    cache, before = fp8_pages(size, 3, 4, "cpu")
    table, lengths = torch.tensor([[2, 0]]), torch.tensor([7])
    sizes = 10.0 ** torch.tensor([-20, -2, 0, 3, 20])[:, None]
    new = (torch.randn(5, width) * sizes).bfloat16()
    new[2, :128] = 0
    vk.append_to_cache(cache, None, table, lengths, new, None)
    q, each = torch.zeros(12, 1, width), torch.arange(12)[:, None]
    found = vk.sparse_mla(q, cache, each, scale=1, value_dim=width)[:, 0]
    written, kept = [10, 11, 0, 1, 2], list(range(3, 10))
    assert torch.equal(found[kept], before.flatten(0, 1)[kept].float())
    assert torch.equal(found[written, -64:], new[:, -64:].float())
    assert all(error(x, y.double()) < 0.04 for x, y in zip(found[written], new, strict=True))
    with pytest.raises(vk.UnsupportedInput, match="k_scale is given"):
        vk.append_to_cache(cache, None, table, lengths, new, None, k_scale=2.0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("size", "width"), [(656, 576), (584, 512)])
def test_the_kernel_appends_the_bytes_that_the_cpu_does(size, width, dtype):
    cache, _ = fp8_pages(size, 3, 5, "cpu")
    on_gpu, table, lengths = cache.cuda(), torch.tensor([[2, 0]]), torch.tensor([9])
    new = (torch.randn(7, width) * 10.0 ** torch.linspace(-20, 20, 7)[:, None]).to(dtype)
    new[2, :128], new[3, 5], new[3, 200] = 0, math.inf, 448
    vk.append_to_cache(cache, None, table, lengths, new, None)
    vk.append_to_cache(on_gpu, None, table.cuda(), lengths.cuda(), new.cuda(), None)
    assert torch.equal(on_gpu.cpu(), cache)


@pytest.mark.parametrize("window", [None, (99, 0)])
def test_mla_decode_reads_fp8_rows(device, window):
    cache, numbers = fp8_pages(656, 9, 48, device, torch.bfloat16)
    q, table = torch.randn(1, 4, 576, device=device).bfloat16(), torch.randperm(9)[None].to(device)
    cache[table[0, 8], 17:] = 255
    lengths = torch.tensor([401], device=device)
    out = vk.mla_decode(q, cache, table, lengths, scale=SCALE, window=window)
    seen = list(range(301 if window else 0, 401))
    assert error(out, exact(q, [(numbers[table[0]], [seen])], SCALE)[0]) < 2**-8


@pytest.mark.gpu
def test_a_captured_call_reads_new_indices_and_counts(each_kernel):
    q, cache = (torch.randn(*x, 576, device="cuda").bfloat16() for x in ((300, 16), (5000,)))
    indices, counts = (q.new_zeros(300, *x, dtype=torch.int32) for x in ([700], []))
    vk.sparse_mla(q, cache, indices, scale=SCALE, counts=counts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = vk.sparse_mla(q, cache, indices, scale=SCALE, counts=counts)
    for _ in range(2):
        indices.random_(-500, 5000), counts.random_(700), out.fill_(math.nan)
        graph.replay()
        assert error(out, exact(q, [(cache, listed(indices, counts))], SCALE)[0]) < 2**-8
