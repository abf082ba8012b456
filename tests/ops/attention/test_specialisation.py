"""The tile table, and what the compiler makes of it. None of this needs a GPU."""

import itertools

import pytest
import torch

from vortex_kernels.bench.shapes import ATTENTION, DECODE, WIDE
from vortex_kernels.jit import report
from vortex_kernels.ops.attention import tile_tables
from vortex_kernels.ops.attention.gpus import H100, Gpu
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.specialisation import plan_launches, specialise
from vortex_kernels.ops.attention.tiling import Kernel
from vortex_kernels.ops.plans import shipped_template

SHAPES = ATTENTION | DECODE | WIDE
# For one thread block, from the CUDA programming guide.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100": 227, "sm_120": 99}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def choose(sizes, tensors=None, dtype=torch.bfloat16, arch="sm_90a", **options):
    q = meta(sizes.batch * sizes.query_len, dtype=dtype)
    return specialise(
        Inputs(q, q, q)._replace(**tensors or {}), sizes, Options(0.1, **options), Gpu(arch, 132)
    )


def sizes_of(name):
    s = SHAPES[name]
    lengths, dims = (s.query_len or s.length, s.length), (s.head_dim, s.value_dim or s.head_dim)
    return Sizes(s.batch, s.heads, s.kv_heads, *lengths, *dims)


def assert_compiles_cleanly(source, constants, most_spilled=0, arch="sm_90a"):
    library = shipped_template(source).build(arch, **constants)
    assert max(kernel.spilled_bytes for kernel in report.resources(library)) <= most_spilled
    # ptxas says so when it has to serialise wgmma or ignore setmaxnreg.
    assert "Performance Loss" not in report.read_report(library)
    assert "warning" not in report.read_report(library)


@pytest.mark.parametrize("name", SHAPES)
def test_benchmarked_shapes_do_not_spill(name):
    chosen = choose(sizes_of(name), right=0 if SHAPES[name].causal else None)
    assert_compiles_cleanly(chosen.source, chosen.constants)


STARTS = meta(5, dtype=torch.int32)
FEATURES = {
    "static fp16": {"static": True, "dtype": torch.float16},
    "window": {"left": 1023, "right": 0},
    "padding": {"tensors": {"mask": meta(4, 1, 1, 4096, dtype=torch.bool)}},
    "bias": {"tensors": {"mask": meta(1, 16, 4096, 4096)}},
    "softcap and sinks": {"softcap": 30.0, "tensors": {"sinks": meta(16)}},
    "mla": {"right": 0, "tensors": {"k_rope": meta(4096, 1, 64)}},
    "packed": {"right": 0, "tensors": {"query_starts": STARTS, "key_starts": STARTS}},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_features_do_not_spill(feature):
    assert_compiles_cleanly(
        Kernel.HOPPER.value, choose(sizes_of("4k"), **FEATURES[feature]).constants
    )


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("4k", "window"),
        ("4k", "bias"),
        ("mla", "mla"),
        ("cogvideo", "packed"),
        ("d256", "softcap and sinks"),
    ],
)
def test_the_8_bit_kernel_compiles(name, feature):
    chosen = choose(sizes_of(name), precision="int8", **FEATURES[feature])
    assert chosen.tiling.kernel is Kernel.HOPPER_INT8
    # It has no register to spare, and parks a few values that its loop hardly uses.
    assert_compiles_cleanly(chosen.source, chosen.constants, most_spilled=64)


def test_mla_does_not_spill():
    assert_compiles_cleanly(
        Kernel.HOPPER.value, choose(sizes_of("mla"), **FEATURES["mla"]).constants
    )


@pytest.mark.parametrize(
    ("arch", "kernel"),
    [(a, k) for a in SHARED_KIB for k in Kernel if k.is_portable or a == "sm_90a"],
)
def test_every_entry_of_the_tables_fits_its_gpu(arch, kernel):
    dims = range(8, 2049, 120) if kernel.is_wide else range(8, 257, 8)
    switch, gpu = (False, True), Gpu(arch, 100)
    for widths in itertools.product(dims, dims):
        for rest in itertools.product(switch, switch, switch if kernel.is_wide else [False]):
            tilings = tile_tables.table(tile_tables.Needs(kernel, gpu, *widths, 1, *rest))
            assert tilings[-1].rows == 64
            assert all(t.shared_bytes(*widths) <= 1024 * SHARED_KIB[arch] for t in tilings)


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 8, 8), (2, 32, 8), (64, 12, 12)])
@pytest.mark.parametrize("dim", [64, 128])
def test_lengths_1_to_300_need_a_handful_of_kernels(batch, heads, kv_heads, dim):
    sweep = (Sizes(batch, heads, kv_heads, n, n, dim, dim) for n in range(1, 301))
    assert len({str(choose(sizes, right=0).constants) for sizes in sweep}) <= 6


def test_decode_packs_a_group_and_splits_only_when_sms_would_idle():
    many, one = choose(sizes_of("decode-32x8k")), choose(sizes_of("decode-1x32k"))
    assert (many.tiling.packed_heads, many.splits) == (4, 1)
    assert one.tiling.packed_heads == 4
    assert 100 < one.units <= 132


def test_a_loop_that_waits_for_the_host_splits_only_long_keys():
    short, long = (Sizes(1, 32, 8, 1, keys, 128, 128) for keys in (2000, 8000))
    assert choose(short).splits > 1 and choose(long, host_bound=True).splits > 1
    assert choose(short, host_bound=True).splits == 1


def test_partial_results_stay_small_whatever_the_keys():
    for queries, keys in itertools.product((1, 100, 5000), (10**3, 10**5, 10**8)):
        chosen = choose(Sizes(1, 4, 4, queries, keys, 128, 128))
        assert chosen.splits == 1 or chosen.units <= 3 * 132


@pytest.mark.parametrize(
    ("name", "options", "lengths"),
    [
        ("16k", {"precision": "int8"}, [15_744, 640]),
        ("flux", {"precision": "auto"}, [4224, 384]),
        ("4k", {"precision": "int8"}, [4096]),
        ("16k", {"precision": "int8", "right": 0}, [16_384]),
        ("16k", {}, [16_384]),
    ],
)
def test_a_nearly_empty_last_wave_of_8_bit_tiles_is_launched_apart(name, options, lengths):
    q = meta(1)
    launches = plan_launches(Inputs(q, q, q), sizes_of(name), Options(0.1, **options), H100)
    ranges = [rows for rows, _ in launches]
    assert len({kernel.source for _, kernel in launches}) == 1
    assert [len(rows) for rows in ranges] == lengths
    assert [row for rows in ranges for row in rows] == list(range(sum(lengths)))
