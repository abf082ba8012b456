"""Which kernel and tiles are chosen, and what the compiler makes of them. No GPU is needed."""

import dataclasses
import itertools

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.flex.variants import alibi
from tests.ops.attention.problems import (
    BIAS,
    FEATURES,
    LATENT,
    PADDING,
    SHAPES,
    SHARED_KIB,
    assert_compiles_cleanly,
    assert_kernel_compiles_cleanly,
    choose,
    choose_paged,
    main_step,
    problem_of,
    short_steps,
    sizes_of,
    variant_of,
)
from tests.support import thorough
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call.gpus import H100, Gpu
from vortex_kernels.ops.attention.call.keys.pages import Pages
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import Sizes
from vortex_kernels.ops.attention.kernels import KERNELS, backward_kernel_for, kernel_for
from vortex_kernels.ops.attention.kernels.hopper import (
    Hopper,
    HopperInt8,
    HopperLatent,
    Short,
    ShortBackward,
)
from vortex_kernels.ops.attention.kernels.needs import Needs, needs_of
from vortex_kernels.ops.attention.planning.selection import choice, cost_model


def units(chosen):
    config = chosen.configs[0]
    return cost_model.tile_count(chosen.problem, config.tiling) * config.splits


def benchmarked(name):
    return choose(sizes_of(name), right=0 if SHAPES[name].causal else None)


DISTINCT = {str(main_step(benchmarked(name)).constants): name for name in SHAPES}.values()


@pytest.mark.parametrize("name", DISTINCT)
def test_benchmarked_shapes_do_not_spill(name):
    assert_kernel_compiles_cleanly(benchmarked(name))


@pytest.mark.parametrize(
    ("name", "feature"), [*(("4k", each) for each in FEATURES), ("mla", "mla")]
)
def test_features_do_not_spill(name, feature):
    chosen = choose(sizes_of(name), **FEATURES[feature])
    assert isinstance(chosen.kernel, Hopper)
    assert_kernel_compiles_cleanly(chosen)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("4k", "window"),
        thorough("4k", "bias"),
        thorough("mla", "mla"),
        ("cogvideo", "packed"),
        ("d256", "softcap and sinks"),
    ],
)
def test_the_8_bit_kernel_compiles(name, feature):
    chosen = choose(sizes_of(name), precision="int8", **FEATURES[feature])
    assert isinstance(chosen.kernel, HopperInt8)
    # It has no register to spare, and parks a few values that its loop hardly uses.
    assert_kernel_compiles_cleanly(chosen, most_spilled=64)


@pytest.mark.parametrize(
    ("arch", "kernel"),
    [
        (a, k)
        for a in SHARED_KIB
        for k in KERNELS
        if k.runs_on(Gpu(a, 1)) and not isinstance(k, HopperLatent | Short)
    ],
    ids=str,
)
def test_every_tiling_fits_its_gpu(arch, kernel):
    wide = "wide heads" in kernel.features
    dims, switch = range(8, 2049, 120) if wide else range(8, 257, 8), (False, True)
    for *rest, fp32 in itertools.product(dims, dims, [1], switch, switch, {False, wide}):
        needs = Needs(Gpu(arch, 100), *rest, fp32=fp32)
        tilings = list(kernel.tilings(needs))
        assert tilings[-1].rows == 64
        assert all(kernel.shared_bytes(each, needs) <= 1024 * SHARED_KIB[arch] for each in tilings)


@pytest.mark.parametrize(("length", "dim", "fields"), [(197, 64, {}), (144, 32, {"mask": BIAS})])
def test_the_short_kernels_do_not_spill(length, dim, fields):
    steps = short_steps(length, dim, **fields)
    assert [step.source for step in steps] == [Short.source, ShortBackward.source]
    for step in steps:
        assert_compiles_cleanly(step.source, step.constants)


def test_short_lengths_take_the_short_kernels_only_where_they_are_baked_in():
    for length, (dim, most) in itertools.product(range(1, 530), {32: 512, 64: 352}.items()):
        sizes = Sizes(256, 12, 12, length, length, dim, dim)
        problem = choose(sizes, static=True).problem
        assert isinstance(kernel_for(problem), Short) or length > most
        assert isinstance(backward_kernel_for(problem), ShortBackward) or length > 208
        assert not isinstance(kernel_for(problem), Short) or length <= 512
        assert isinstance(choose(sizes).kernel, Hopper)


@pytest.mark.parametrize(
    "fields", [{}, {"queries": 8192}, LATENT], ids=["decoding", "prefill", "mla"]
)
def test_paged_kernels_do_not_spill(fields):
    assert_kernel_compiles_cleanly(choose_paged(**fields))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_an_fp8_cache_has_tiles_that_fit_at_every_width(arch):
    for dim, queries in itertools.product(range(16, 257, 16), (1, 8192)):
        kernel, problem, (config,) = choose_paged(
            queries=queries, dim=dim, pages=Pages(size=16, fp8=True), arch=arch
        )
        assert kernel.fits(config.tiling, needs_of(problem))


def test_an_option_that_no_kernel_declares_is_refused():
    @dataclasses.dataclass(frozen=True)
    class WithDropout(Options):
        dropout: float = 0.0

    problem = choose(sizes_of("4k")).problem
    assert isinstance(kernel_for(problem._replace(options=WithDropout(0.1))), Hopper)
    with pytest.raises(vk.UnsupportedInput, match=r"no kernel .* takes all of .*dropout"):
        kernel_for(problem._replace(options=WithDropout(0.1, dropout=0.5)))


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 8, 8), (2, 32, 8), (64, 12, 12)])
@pytest.mark.parametrize("dim", [64, 128])
def test_lengths_1_to_300_need_a_handful_of_kernels(batch, heads, kv_heads, dim):
    sweep = (Sizes(batch, heads, kv_heads, n, n, dim, dim) for n in range(1, 301))
    assert len({str(main_step(choose(sizes, right=0)).constants) for sizes in sweep}) <= 6


def test_a_llamas_generations_need_five_builds_beside_the_launcher():
    steps = []
    for batch, length in itertools.product((1, 4, 32), (12, 61, 200, 777, 1500, 2048, 3000)):
        for queries, keys in ((length, length), (1, length + 1), (1, length + 20)):
            q, k = (
                torch.empty(1).bfloat16().expand(batch, *n, 128) for n in ((16, queries), (4, keys))
            )
            mask = torch.empty(batch, 1, queries, keys, dtype=torch.bool) if batch > 1 else None
            causal = mask is None and queries > 1
            problem = problem_of(q, k, k, mask, H100, exact=False, causal=causal, host_bound=True)
            steps += choice.choose(problem).steps()
    assert len(shipped.requests(steps, "sm_90a")) == 5


def test_decode_packs_a_group_and_splits_only_when_sms_would_idle():
    many, one = choose(sizes_of("decode-32x8k")), choose(sizes_of("decode-1x32k"))
    assert (many.configs[0].tiling.packed_heads, many.configs[0].splits) == (4, 1)
    assert one.configs[0].tiling.packed_heads == 4
    assert 100 < units(one) <= 132
    assert units(choose(sizes_of("decode-1x4k"))) == 64
    padded = choose(sizes_of("decode-1x32k"), mask=PADDING)
    assert main_step(many).constants == main_step(one).constants == main_step(padded).constants


def test_a_loop_that_waits_for_the_host_splits_only_long_keys():
    def splits(queries, keys, **options):
        return choose(Sizes(1, 32, 8, queries, keys, 128, 128), **options).configs[0].splits

    assert splits(1, 2000) > 1 and splits(1, 8000, host_bound=True) > 1
    assert splits(1, 2000, host_bound=True) == splits(5, 1000, host_bound=True) == 1
    assert splits(5, 30_000, host_bound=True) > 1


def test_partial_results_stay_small_whatever_the_keys():
    for queries, keys in itertools.product((1, 100, 5000), (10**3, 10**5, 10**8)):
        chosen = choose(Sizes(1, 4, 4, queries, keys, 128, 128))
        assert chosen.configs[0].splits == 1 or units(chosen) <= 3 * 132


@pytest.mark.parametrize(
    ("name", "options", "ranges"),
    [
        ("16k", {"precision": "int8"}, [(0, 15_744), (15_744, None)]),
        ("flux", {"precision": "auto"}, [(0, 4224), (4224, None)]),
        ("4k", {"precision": "int8"}, [(0, None)]),
        ("16k", {"precision": "int8", "right": 0}, [(0, None)]),
        ("16k", {"precision": "int8", "variant": variant_of(alibi)}, [(0, None)]),
        ("16k", {}, [(0, None)]),
    ],
)
def test_a_nearly_empty_last_wave_of_8_bit_tiles_is_launched_apart(name, options, ranges):
    assert [(each.start, each.end) for each in choose(sizes_of(name), **options).configs] == ranges
