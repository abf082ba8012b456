"""The steps of every kernel fit their compiled entry points. No GPU is needed."""

import itertools

import pytest
import torch

from tests.ops.attention.flex.variants import capped, causal
from tests.ops.attention.problems import (
    BIAS,
    FEATURES,
    LATENT,
    SHARED_KIB,
    backward_steps,
    choose,
    choose_paged,
    sizes_of,
    variant_of,
)
from tests.support import thorough
from vortex_kernels.jit import target
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call.gradients import Backward
from vortex_kernels.ops.attention.call.keys.pages import Pages, Scaling
from vortex_kernels.ops.attention.kernels import KERNELS, backward_kernel_for
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.planning import forward

TABLE = torch.zeros(1, 1, dtype=torch.bfloat16)
VARIANT = variant_of(lambda s, b, h, q, k: s * TABLE[h, q - k], causal, learned=(0,))
CALLS = {
    "padding": ("4k", FEATURES["padding"], "summarise attend"),
    "short": ("vit", {"static": True}, "attend"),
    "packed": ("4k", FEATURES["packed"], "attend"),
    "mla": ("mla", FEATURES["mla"], "attend"),
    "tokens first": ("4k", FEATURES["alibi"] | {"tokens_first": True}, "attend"),
    "split keys": ("decode-1x32k", {"return_lse": True}, "attend merge"),
    "int8": ("4k", {"precision": "int8", "mask": BIAS}, "summarise find_live_keys quantise attend"),
    "last wave": ("16k", {"precision": "int8"}, "quantise attend attend merge"),
    "fp32": ("4k", {"dtype": torch.float32}, "cut cut cut attend"),
    "wide fp32": ("d1024", {"dtype": torch.float32}, "cut cut attend"),
    "wide": ("d1024", {}, "attend"),
    "portable": ("llama", {"portable": True, "right": 0}, "attend"),
    "portable int8": ("4k", {"portable": True, "precision": "int8"}, "quantise attend"),
    "portable wide": ("d1024", {"portable": True}, "attend"),
    "variant": ("4k", {"variant": VARIANT}, "spread sort_tiles attend"),
    "variant in 8 bits": (
        "1k",
        {"variant": variant_of(capped, causal, (64, 100)), "precision": "int8"},
        "spread regroup find_live_keys quantise attend",
    ),
    "paged": (
        None,
        {"pages": Pages(size=16, fp8=True, offsets=True, k_scaling=Scaling(per_head=True))},
        "attend",
    ),
    "paged for an engine": (
        None,
        {"pages": Pages(size=16, into=True, mask_rank=2), "batch_invariant": True},
        "attend",
    ),
    "paged wide": (None, {"dim": 512, "pages": Pages(size=16, fp8=True)}, "attend"),
    "latent": (None, LATENT, "attend"),
    "portable latent": (None, LATENT | {"portable": True}, "attend"),
}


def chosen(call):
    name, fields, _ = CALLS[call]
    return choose(sizes_of(name), **fields) if name else choose_paged(**fields)


@pytest.fixture(autouse=True)
def for_hopper():
    if target.current_arch() != "sm_90a":
        pytest.skip("Hopper's kernels cannot be compiled for this GPU")


# Other calls have the same sources as these.
REPEATS = {"padding", "packed", "mla", "last wave", "wide", "variant"}


@pytest.mark.parametrize("call", [thorough(call) if call in REPEATS else call for call in CALLS])
def test_arguments_fit(call):
    kernel, problem, configs = chosen(call)
    views = Operands(problem)
    steps = kernel.steps(problem, configs, views)
    assert " ".join(step.entry_point for step in steps) == CALLS[call][2]
    shipped.bind(steps, views.results, torch.device("cpu"))


@pytest.mark.parametrize("call", CALLS)
def test_a_plan_launches_what_was_chosen_though_it_forgets_the_lengths(
    call, monkeypatch, fresh_plans
):
    def builds(steps):
        return [(step.source, step.constants) for step in steps]

    bound = []
    monkeypatch.setattr(shipped, "bind", lambda steps, *_: bound.extend(steps))
    forward.bind(chosen(call), torch.device("cpu"))
    assert builds(bound) == builds(chosen(call).steps())


@pytest.mark.parametrize(
    ("wanted", "fields", "passes"),
    [
        (["mask_gradient"], {"mask": BIAS, "dropout_p": 0.1}, 1),
        (["deterministic"], FEATURES["packed"] | FEATURES["alibi"], 2),
        (["sink_gradient"], FEATURES["softcap and sinks"] | {"portable": True}, 1),
        (["captured_gradient"], {"variant": VARIANT, "portable": True}, 1),
        ([], {"static": True}, 1),
    ],
    ids=["bias and dropout", "packed", "portable", "variant", "short"],
)
def test_the_backward_passs_arguments_fit(wanted, fields, passes):
    steps, views = backward_steps("vit" if "static" in fields else "gpt2", wanted, **fields)
    assert [step.entry_point for step in steps].count("differentiate") == passes
    shipped.bind(steps, views.results, torch.device("cpu"))


def test_every_kernel_is_covered():
    assert {chosen(call).kernel for call in CALLS} == set(KERNELS)


@pytest.mark.parametrize(
    "change", [{"scale": 1}, {"left": 2**31}, {"q": None}, {"k": "lse"}, {"dropout": 0.5}], ids=str
)
def test_an_argument_that_does_not_fit_is_noticed(change):
    step = chosen("split keys").steps()[0]
    change = {name: step.arguments.get(value, value) for name, value in change.items()}
    with pytest.raises(TypeError, match=next(iter(change))):
        shipped.bind([step._replace(arguments=step.arguments | change)], [], torch.device("cpu"))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_pair_of_widths_has_backward_passes_for_all_three_gradients(arch):
    for dims in itertools.product(range(8, 257, 24), [8, 64, 136, 256, 2048]):
        sizes = sizes_of("4k")._replace(head_dim=dims[0], value_dim=dims[1])
        backward = Backward(choose(sizes, arch=arch, mask=BIAS).problem)
        passes = backward_kernel_for(backward.forward).choose(backward).each
        assert sorted("".join(one.gradients for one in passes)) == ["k", "q", "v"]
