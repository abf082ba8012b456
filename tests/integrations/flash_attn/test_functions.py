"""FlashAttention 2's functions without a cache, against float64."""

import inspect
import sys

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import derivatives
from tests.ops.attention.oracle import assert_matches, offsets, random_qkv
from tests.ops.attention.packing import packed_qkv
from tests.ops.attention.paged.caches import Batch
from tests.support import same_bits
from vortex_kernels.integrations import flash_attn
from vortex_kernels.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func
from vortex_kernels.ops.attention.api import backend

SCORES = "softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0"
OPTIONS = f"dropout_p=0.0 {SCORES} alibi_slopes=None deterministic=False return_attn_probs=False"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {  # Those of flash-attn 2.8.3.
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_kvpacked_func": f"q kv {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv {OPTIONS}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None "
    f"{SCORES} rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
}
MEANINGS = {  # Its options, and the oracle's.
    "defaults": ({}, {}),
    "causal": ({"causal": 1, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
    "window": ({"window_size": [40, 0]}, {"window": (40, 0)}),
    "left side": ({"window_size": (0, -1)}, {"window": (0, None)}),
    "right side": ({"window_size": (-1, 7)}, {"window": (None, 7)}),
    "causal window": ({"window_size": (30, 30), "causal": True}, {"window": (30, 0)}),
    "softcap": ({"softcap": 2.0, "deterministic": True}, {"softcap": 2.0}),
}


def tokens_first(device, **sizes):
    return [x.transpose(1, 2).contiguous() for x in random_qkv(device, **sizes)]


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_the_order_and_defaults_are_flash_attns(name):
    found = [
        x.name if x.default is x.empty else f"{x.name}={x.default}".replace(" ", "")
        for x in inspect.signature(getattr(flash_attn, name)).parameters.values()
    ]
    assert found == SIGNATURES[name].split()


def test_nothing_takes_the_packages_name():
    assert sys.modules.get("flash_attn") is not flash_attn


@pytest.mark.parametrize("meaning", MEANINGS)
@pytest.mark.parametrize(("queries", "keys"), [(130, 200), (200, 130)])
@pytest.mark.halved
def test_a_batch(device, meaning, queries, keys):
    theirs, ours = MEANINGS[meaning]
    qkv = tokens_first(device, kv_heads=2, queries=queries, keys=keys)
    out, lse, weights = flash_attn_func(*qkv, return_attn_probs=True, **theirs)
    assert_matches(out.transpose(1, 2), lse, *heads_first(*qkv), **ours)
    assert out.is_contiguous(), "callers view it as [B, S, H * D]"
    assert weights.numel() == 0
    assert same_bits(flash_attn_func(*qkv, **theirs), out)


@pytest.mark.parametrize("meaning", ["defaults", "causal", "softcap"])
def test_packed_sequences_and_their_gradients(device, meaning):
    theirs, ours = MEANINGS[meaning]
    lengths = [70, 0, 130, 1], [90, 5, 130, 40]
    qkv = packed_qkv(device, *map(sum, lengths))
    rest = *(offsets(each, device) for each in lengths), *map(max, lengths)
    seeds = [derivatives.seed_for(*qkv[::2])]

    def attend(*qkv):
        return flash_attn_varlen_func(*qkv, *rest, return_attn_probs=True, **theirs)

    def truth(*qkv):
        return derivatives.exact_packed(*qkv, *lengths, **ours)

    (out, lse, _), (expected, expected_lse) = attend(*qkv), truth(*qkv)
    derivatives.assert_close([out], [expected], qkv[:1])
    torch.testing.assert_close(lse.double(), expected_lse.T, atol=2e-4, rtol=1e-5)
    found = derivatives.gradients(attend, qkv, seeds)
    derivatives.assert_close(found, derivatives.in_float64(truth, qkv, seeds), qkv)


@pytest.mark.parametrize("varlen", ["", "varlen_"])
@pytest.mark.parametrize("joined", ["qkv", "kv"])
def test_the_joined_forms_pass_every_option_on_and_copy_nothing(
    device, varlen, joined, monkeypatch
):
    outer = (150,) if varlen else (2, 75)
    whole = torch.randn(*outer, 3, 4, 64, device=device).bfloat16().requires_grad_()
    q, k, v = whole.unbind(-3)
    starts = offsets([100, 50], device)
    lengths = (starts, starts, 100, 100) if varlen else ()
    given = (whole, *lengths[::2]) if joined == "qkv" else (q, whole[..., 1:, :, :], *lengths)
    options = 0.2, 0.3, True, (20, -1), 4.0, torch.rand(4, device=device), True

    def run(name, *tensors):
        torch.manual_seed(0)
        out = getattr(flash_attn, name)(*tensors, *options)
        return out, *torch.autograd.grad(out.square().sum(), whole)

    expected = run(f"flash_attn_{varlen}func", q, k, v, *lengths)
    seen, real = [], backend.run
    monkeypatch.setattr(backend, "run", lambda *x: seen.append(x) or real(*x))
    assert all(map(same_bits, run(f"flash_attn_{varlen}{joined}packed_func", *given), expected))
    tensors, request, _ = seen[0]
    assert [x.data_ptr() for x in tensors[:3]] == [x.data_ptr() for x in (q, k, v)]
    assert request.deterministic is True


@pytest.mark.parametrize("layout", ["dense", "heads first", "padded rows", "one head"])
def test_new_lengths_in_any_layout_give_the_bits_of_attention(device, layout):
    for queries, keys in (130, 200), (131, 203), (1, 700), (0, 9):
        heads = 1 if layout == "one head" else 4
        qkv = tokens_first(device, heads=heads, queries=queries, keys=keys)
        if layout == "heads first":
            qkv = heads_first(*(x.contiguous() for x in heads_first(*qkv)))
        if layout == "padded rows":
            qkv = [x[..., :60] for x in qkv]
        out, lse, _ = flash_attn_func(*qkv, causal=True, return_attn_probs=True)
        expected, expected_lse = vk.attention(*heads_first(*qkv), causal=True, return_lse=True)
        assert same_bits(out.transpose(1, 2), expected) and same_bits(lse, expected_lse)
        assert out.is_contiguous() == expected.transpose(1, 2).is_contiguous()


def test_dropout_is_that_of_attention(device):
    qkv = tokens_first(device)
    torch.manual_seed(0)
    out = flash_attn_func(*qkv, 0.3)
    torch.manual_seed(0)
    assert same_bits(out.transpose(1, 2), vk.attention(*heads_first(*qkv), dropout_p=0.3))


def test_packed_queries_on_pages(device):
    batch, counts = Batch(device, [300, 40, 513], page=256), [100, 1, 64]
    q, starts = batch.queries(counts, 8), (offsets(x, device) for x in (counts, batch.lengths))
    given = q, batch.k_cache, batch.v_cache, *starts, 100, 513
    slopes = torch.rand(8, device=device) / 4
    options = {"alibi_slopes": slopes, "block_table": batch.table}
    out, lse, _ = flash_attn_varlen_func(*given, return_attn_probs=True, **options)
    batch.assert_matches(out, lse.T, q, counts, causal=False, alibi=slopes)
    assert same_bits(flash_attn_varlen_func(*given, **options), out)
    with pytest.raises(vk.UnsupportedInput, match=r"^dropout_p is 0.1; .* block_table"):
        flash_attn_varlen_func(*given, 0.1, block_table=batch.table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alibi_slopes": torch.ones(3, 4)}, r"^alibi_slopes is .* \[4\] or \[2, 4\]"),
        ({"alibi_slopes": torch.ones(4).half()}, "^alibi_slopes is torch.float16"),
        ({"alibi_slopes": [0.5] * 4}, "^alibi_slopes is a list"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "^alibi_slopes requires a gradient"),
        ({"dropout_p": 0.1, "return_attn_probs": True}, "^return_attn_probs is True with dropout"),
        ({"softmax_scale": "large"}, "^softmax_scale is 'large'"),
        ({"softmax_scale": "scale"}, "^softmax_scale is 'scale'"),
        ({"window_size": 5}, "^window_size is 5"),
        ({"window_size": (1.5, 0)}, "^window_size is"),
        ({"causal": "top_left"}, "^causal is 'top_left'"),
        ({"softcap": "none"}, "^softcap is 'none'"),
        ({"q": torch.ones(9, 4, 64)}, "^q has shape"),
        ({"v": None}, "^v is"),
    ],
)
def test_a_refusal_has_the_callers_name_for_the_argument(options, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        flash_attn_func(**dict(zip("qkv", tokens_first("cpu"), strict=True)) | options)


def test_a_joined_tensor_of_the_wrong_count_is_refused():
    with pytest.raises(vk.UnsupportedInput, match=r"^qkv has shape \[2, 9, 2, 4, 64\]"):
        flash_attn.flash_attn_qkvpacked_func(torch.ones(2, 9, 2, 4, 64))


@pytest.mark.parametrize("compiled", [False, True])
def test_numbers_may_come_as_tensors_and_offsets_start_late(device, compiled):
    qkv, starts = packed_qkv(device, 96, 96), torch.tensor([8, 40, 96], device=device).int()

    def attend(*qkv, **options):
        longest = starts.diff().max()
        return flash_attn_varlen_func(*qkv, starts, starts, longest, longest, **options)

    options = {"softmax_scale": torch.tensor(0.25), "window_size": torch.tensor([20, 0])}
    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
        options = {name: x.tolist() for name, x in options.items()}
    out = attend(*qkv, **options)
    assert (out[:8] == 0).all()
    for rows in (slice(8, 40), slice(40, 96)):
        own, *parts = (x[rows].transpose(0, 1)[None] for x in (out, *qkv))
        assert_matches(own, None, *parts, scale=0.25, window=(20, 0))
