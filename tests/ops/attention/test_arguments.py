"""Bad arguments are refused by name."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import offsets, random_qkv


class Wrapper(torch.Tensor):
    """Like DTensor, it has a shape and strides but no memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


def wrapped(x):
    return torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, dtype=x.dtype, device=x.device)


BAD_TENSORS = {
    "k is a Wrapper": lambda q, k, v: (q, wrapped(k), v),
    "q is a list": lambda q, k, v: ([1.0], k, v),
    "v is a NoneType": lambda q, k, v: (q, k, None),
    "k is on meta": lambda q, k, v: (q, k.to("meta"), v),
    "k is sparse": lambda q, k, v: (q, k.to_sparse(), v),
    "v is torch.float16, but q is torch.bfloat16": lambda q, k, v: (q, k, v.half()),
    "q is torch.int32": lambda q, k, v: (q.int(), k.int(), v.int()),
    r"q has shape \[4, 200, 64\]": lambda q, k, v: (q[0], k, v),
    "v has shape": lambda q, k, v: (q, k, v[:, :, 1:]),
    "k has head dim 32": lambda q, k, v: (q, k[..., :32], v),
    "k has 3 heads": lambda q, k, v: (q, k[:, :3], v[:, :3]),
    "k has a batch of 1": lambda q, k, v: (q, k[:1], v[:1]),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_bad_tensors(device, message):
    vk.attention(*map(torch.nn.Parameter, random_qkv(device), [False] * 3))
    vk.attention(*random_qkv(device))  # Its plan must not be reused for the bad call.
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.attention(*BAD_TENSORS[message](*random_qkv(device)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("causal", "yes"),
        ("causal", None),
        ("scale", math.nan),
        ("scale", "0.1"),
        ("scale", torch.tensor(0.1)),
        ("window", 5),
        ("window", (-1, -1)),
        ("window", (1.5, 2)),
        ("window", {1: 2}),
        ("softcap", 0.0),
        ("softcap", math.inf),
        ("precision", "fp4"),
        ("kernel", "fastest"),
        ("return_lse", "no"),
        ("static", None),
        ("mask", [[True]]),
        ("mask", torch.ones(200, 200, dtype=torch.int64)),
        ("mask", torch.ones(200, 199, dtype=torch.bool)),
        ("mask", torch.ones(1, 1, 1, 1, 200, dtype=torch.bool)),
        ("sinks", torch.ones(3)),
        ("sinks", torch.ones(4, dtype=torch.int32)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, torch.Tensor) else str(value),
)
def test_bad_options(device, name, value):
    if isinstance(value, torch.Tensor):
        value = value.to(device)
    with pytest.raises(vk.UnsupportedInput, match=f"^{name} .*accepted"):
        vk.attention(*random_qkv(device), **{name: value})


@pytest.mark.parametrize("keyword", ["attn_mask", "enable_gqa", "is_causal"])
def test_unknown_keywords_are_not_dropped(keyword):
    with pytest.raises(TypeError, match=keyword):
        vk.attention(*random_qkv("cpu"), **{keyword: True})


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks"])
def test_a_gradient_is_kept_even_after_a_call_without(device, name):
    arguments = dict(zip("qkv", random_qkv(device), strict=True))
    arguments |= {"mask": torch.zeros(200, device=device), "sinks": torch.zeros(4, device=device)}
    arguments[name].requires_grad_()
    with torch.no_grad():
        assert not vk.attention(**arguments).requires_grad
    vk.attention(**arguments).sum().backward()
    assert arguments[name].grad.any()


def test_a_projection_does_not_silently_lose_its_gradient(device):
    projection = torch.nn.Linear(64, 64, device=device, dtype=torch.bfloat16)
    x = random_qkv(device)[0]
    (x + vk.attention(projection(x), x, x)).sum().backward()
    assert projection.weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "precision", "message"),
    [
        ({"dtype": torch.float64}, "exact", "q is torch.float64"),
        ({"dim": 2056}, "exact", "q has head dim 2056; accepted: up to 2048"),
        ({"value_dim": 512}, "int8", "v has head dim 512; accepted in 8 bits: up to 256"),
    ],
)
def test_cuda_never_falls_back(shape, precision, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.attention(*random_qkv("cuda", **shape), precision=precision)


@pytest.mark.gpu
def test_a_gpu_older_than_sm_80(pretend):
    pretend(arch="sm_75")
    with pytest.raises(
        vk.UnsupportedInput, match="the GPU is sm_75; accepted for attention: sm_80"
    ):
        vk.attention(*random_qkv("cuda"))


@pytest.mark.gpu
def test_two_devices():
    q, k, v = random_qkv("cuda")
    with pytest.raises(vk.UnsupportedInput, match="v is on cpu, but q is on cuda"):
        vk.attention(q, k, v.cpu())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"cu_seqlens_q": None}, "cu_seqlens_q is a NoneType"),
        (lambda s: {"cu_seqlens_q": s.float()}, "cu_seqlens_q is torch.float32"),
        (lambda s: {"cu_seqlens_k": s[:2]}, "cu_seqlens_k has 2 entries"),
        (lambda s: {"max_seqlen_k": s[1]}, "max_seqlen_k is tensor"),
        (lambda s: {"static": True}, "static is True"),
    ],
)
def test_bad_packing(device, change, message):
    q = torch.randn(10, 2, 64, device=device).bfloat16()
    starts = offsets([4, 6], device)
    packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 6, "max_seqlen_k": 6}
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.attention_varlen(q, q, q, **packing | change(starts))


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize(
    ("name", "valid", "equal"),
    [
        ("causal", True, 1),
        ("window", (3, 0), (3.0, 0)),
        ("return_lse", True, 1),
        ("static", False, 0),
        ("scale", 1.0, 1 + 0j),
    ],
)
def test_a_bad_option_is_refused_after_a_valid_one_that_equals_it(
    device, queries, name, valid, equal
):
    qkv = random_qkv(device, queries=queries, keys=200)
    vk.attention(*qkv, **{name: valid})
    with pytest.raises(vk.UnsupportedInput, match=f"{name} is"):
        vk.attention(*qkv, **{name: equal})


def test_the_same_for_stated_lengths(device):
    q, starts = random_qkv(device)[0][0].transpose(0, 1), offsets([200], device)
    vk.attention_varlen(q, q, q, starts, starts, 200, 200)
    with pytest.raises(vk.UnsupportedInput, match=r"max_seqlen_q is 200\.0"):
        vk.attention_varlen(q, q, q, starts, starts, 200.0, 200)


@pytest.mark.usefixtures("loaded_launcher")
def test_vmap_is_refused_by_name(device):
    qkv = random_qkv(device)
    vk.attention(*qkv)
    for function in (vk.attention, vk.flex_attention):
        with pytest.raises(vk.UnsupportedInput, match="q comes from vmap"):
            torch.vmap(function)(*(x[None] for x in qkv))
