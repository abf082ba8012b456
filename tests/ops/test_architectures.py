"""Every shipped kernel compiles for each GPU that the docs claim. None of this needs a GPU."""

import functools
import math
import os

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.flex.variants import alibi, causal
from tests.ops.attention.problems import (
    BIAS,
    FEATURES,
    LATENT,
    SHARED_KIB,
    assert_compiles_cleanly,
    assert_kernel_compiles_cleanly,
    backward_steps,
    choose,
    choose_paged,
    main_step,
    short_steps,
    sizes_of,
    sparse_steps,
    variant_of,
)
from tests.support import thorough
from vortex_kernels.bench.shapes import concat_tensors
from vortex_kernels.jit import KERNELS_DIR
from vortex_kernels.jit.build import toolchain
from vortex_kernels.ops import rotary
from vortex_kernels.ops.attention.call.keys.pages import Pages
from vortex_kernels.ops.attention.kernels import BACKWARD_KERNELS, KERNELS
from vortex_kernels.ops.attention.kernels.hopper import HopperWide
from vortex_kernels.ops.attention.kernels.steps import fp32_parts, mask_summary, split_keys, variant
from vortex_kernels.ops.attention.planning import append
from vortex_kernels.ops.mla.concat import CONCAT_SOURCE, concat_constants
from vortex_kernels.ops.shipped import shipped_template

ARCHES = pytest.mark.parametrize("arch", SHARED_KIB)
PASSES = {
    fp32_parts.SOURCE: fp32_parts.constants(32, halves=True),
    mask_summary.SOURCE: {"MASK_T": torch.bfloat16},
    mask_summary.BLOCKS_SOURCE: {},
    mask_summary.ORDER_SOURCE: {},
    split_keys.SOURCE: split_keys.merge_constants(torch.bfloat16, torch.float32, True, True),
    CONCAT_SOURCE: concat_constants(*concat_tensors(2, "cpu")),
    append.SOURCE: append.step(torch.bfloat16, Pages(latent=True, row_bytes=656)).constants,
    rotary.SOURCE: {"T": torch.bfloat16, "TABLE_T": torch.float32},
}
PROBLEMS = {
    "exact": ("llama", {"right": 0}),
    "narrow": ("cogvideo", {}),
    "widest": ("d256", FEATURES["padding"]),
    "int8": ("4k", {"precision": "int8"}),
    "fp32": ("4k", {"dtype": torch.float32}),
    "wide": ("d1024", {}),
}


@ARCHES
@pytest.mark.parametrize("problem", ["exact", "int8", "fp32"])
@pytest.mark.halved
def test_the_portable_kernels_fit_and_do_not_spill(arch, problem):
    name, options = PROBLEMS[problem]
    chosen = choose(sizes_of(name), arch=arch, portable=True, **options)
    assert "portable" in chosen.kernel.features
    assert main_step(chosen).constants.get("FP8_VALUES", False) == (
        problem == "int8" and arch in ("sm_89", "sm_120")
    )
    assert_kernel_compiles_cleanly(chosen, arch=arch)


@ARCHES
@pytest.mark.parametrize("problem", ["narrow", "widest", "wide"])
@pytest.mark.thorough
def test_at_other_widths_too(arch, problem):
    test_the_portable_kernels_fit_and_do_not_spill(arch, problem)


@ARCHES
@pytest.mark.halved
def test_the_portable_kernel_compiles_for_an_fp8_cache(arch):
    assert_kernel_compiles_cleanly(
        choose_paged(arch=arch, portable=True, pages=Pages(size=16, fp8=True))
    )


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        *(("sm_90a", name) for name in ("llama", "cogvideo", "mla", "d256", "d512")),
        *((arch, "llama") for arch in ("sm_80", "sm_120")),
        *(thorough(arch, "llama") for arch in ("sm_86", "sm_89", "sm_100")),
        thorough("sm_86", "d256"),
        thorough("sm_86", "d512"),
    ],
)
def test_the_backward_kernels_fit_and_hardly_spill(arch, name):
    for step in backward_steps(name, arch=arch, right=0)[0]:
        assert_compiles_cleanly(step.source, step.constants, 0 if arch == "sm_90a" else 64, arch)


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_tiles_for_blocks_of_64_share_an_sm_and_do_not_spill(precision):
    chosen = choose(
        sizes_of("wan"), variant=variant_of(None, causal, (64, 64)), precision=precision
    )
    tiling = chosen.configs[0].tiling
    assert (tiling.rows, tiling.keys) == (64, 64) and tiling.resident_blocks > 1
    assert_kernel_compiles_cleanly(chosen)


@pytest.mark.parametrize("name", ["4k", "d1024"])
def test_fp32_on_hopper_does_not_spill(name):
    chosen = choose(sizes_of(name), dtype=torch.float32)
    assert type(chosen.kernel) is HopperWide
    assert_kernel_compiles_cleanly(chosen)


@ARCHES
@pytest.mark.parametrize("source", PASSES)
@pytest.mark.halved
def test_the_other_kernels_do_not_spill(arch, source):
    assert_compiles_cleanly(source, PASSES[source], arch=arch)


def test_tiles_past_a_gpus_shared_memory_do_not_compile():
    step = main_step(choose(sizes_of("d256"), arch="sm_80"))
    with pytest.raises(vk.CompileError, match="do not fit in shared memory"):
        shipped_template(step.source).build("sm_86", **step.constants)


def test_no_source_is_left_out():
    shipped = {str(path.relative_to(KERNELS_DIR)) for path in KERNELS_DIR.rglob("*.cu")}
    probes = {
        path for path in shipped if path.startswith(("probes/", "launcher/"))
    }  # Tested apart.
    assert shipped - probes == {
        *PASSES,
        variant.SOURCE,
        *(step.source for step in sparse_steps("sm_90a").values()),
        *(kernel.source for kernel in [*KERNELS, *BACKWARD_KERNELS]),
    }


@ARCHES
@pytest.mark.parametrize("name", ["prefill", "decoding", "backward", "indexer"])
@pytest.mark.halved
def test_sparse_mla_compiles(arch, name):
    step = sparse_steps(arch)[name]
    assert_compiles_cleanly(step.source, step.constants, 64, arch)


@pytest.fixture(params=os.environ.get("VORTEX_TEST_TOOLKITS", "").split(os.pathsep))
def other_toolkit(request, monkeypatch):
    """A CUDA 12 toolkit, as a torch that was built for it would find it."""
    if not request.param:
        pytest.skip("needs VORTEX_TEST_TOOLKITS, the folders of CUDA 12 toolkits")
    monkeypatch.setenv("CUDA_HOME", request.param)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    return toolchain.find_toolkit()


def forward_steps(arch, problem, **more):
    name, options = PROBLEMS[problem]
    return choose(sizes_of(name), arch=arch, **options, **more).steps()


STEPS = {
    **{
        f"{problem} on {arch}": (arch, functools.partial(forward_steps, arch, problem))
        for arch in ("sm_90a", "sm_89")
        for problem in ("exact", "int8", "wide")
    },
    **{
        f"backward on {arch}": (arch, lambda arch=arch: backward_steps("llama", arch=arch)[0])
        for arch in ("sm_90a", "sm_89")
    },
    "wide backward": ("sm_90a", lambda: backward_steps("d512")[0]),
    "variant": ("sm_80", lambda: forward_steps("sm_80", "int8", variant=variant_of(alibi, causal))),
    "short": ("sm_90a", lambda: short_steps(49, 32, mask=BIAS)),
    "latent": ("sm_90a", lambda: choose_paged(**LATENT).steps()),
    **{
        f"sparse {name}": ("sm_90a", lambda name=name: [sparse_steps("sm_90a")[name]])
        for name in ("decoding", "backward", "indexer")
    },
    "wide fp32": ("sm_90a", lambda: forward_steps("sm_90a", "wide", dtype=torch.float32)),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.halved
def test_the_attention_kernels_compile_with_cuda_12(other_toolkit, name):
    arch, steps = STEPS[name]
    for step in steps():  # The other steps share these files, or are tested below.
        if step.entry_point in ("attend", "differentiate", "select_keys"):
            assert_compiles_cleanly(step.source, step.constants, math.inf, arch, step.header)


@pytest.mark.parametrize("source", PASSES)
@pytest.mark.halved
def test_the_other_kernels_compile_with_cuda_12(other_toolkit, source):
    assert_compiles_cleanly(source, PASSES[source])


def test_the_loader_builds_a_whole_library_with_cuda_12(other_toolkit, cache):
    step = main_step(choose(sizes_of("4k")))
    library = shipped_template(step.source).build("sm_90a", **step.constants)
    assert library.parent.name == f"nvcc-{other_toolkit.version}"
