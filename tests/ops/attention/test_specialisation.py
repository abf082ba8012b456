"""The tile table, and what the compiler makes of it. None of this needs a GPU."""

import itertools

import pytest
import torch

from vortex_kernels.bench.shapes import ATTENTION, DECODE
from vortex_kernels.jit import report
from vortex_kernels.ops.attention import tiles
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.merge import MERGE_SOURCE
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.passes import MASK_SUMMARY_SOURCE
from vortex_kernels.ops.attention.specialisation import (
    HOPPER_SOURCE,
    INT8_SOURCE,
    plan_launches,
    specialise,
)
from vortex_kernels.ops.plans import shipped_template

SHAPES = ATTENTION | DECODE


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def choose(sizes, tensors=None, dtype=torch.bfloat16, **options):
    q = meta(sizes.batch * sizes.query_len, dtype=dtype)
    return specialise(
        Inputs(q, q, q)._replace(**tensors or {}), sizes, Options(0.1, **options), 132
    )


def sizes_of(name):
    s = SHAPES[name]
    lengths, dims = (s.query_len or s.length, s.length), (s.head_dim, s.value_dim or s.head_dim)
    return Sizes(s.batch, s.heads, s.kv_heads, *lengths, *dims)


def assert_compiles_cleanly(source, constants, most_spilled=0):
    library = shipped_template(source).build("sm_90a", **constants)
    assert max(kernel.spilled_bytes for kernel in report.resources(library)) <= most_spilled
    # ptxas says so when it has to serialise wgmma or ignore setmaxnreg.
    assert "Performance Loss" not in report.read_report(library)
    assert "warning" not in report.read_report(library)


@pytest.mark.parametrize("name", SHAPES)
def test_benchmarked_shapes_do_not_spill(name):
    chosen = choose(sizes_of(name), right=0 if SHAPES[name].causal else None)
    assert_compiles_cleanly(HOPPER_SOURCE, chosen.constants)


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
    assert_compiles_cleanly(HOPPER_SOURCE, choose(sizes_of("4k"), **FEATURES[feature]).constants)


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
    assert chosen.source == INT8_SOURCE
    # It has no register to spare, and parks a few values that its loop hardly uses.
    assert_compiles_cleanly(INT8_SOURCE, chosen.constants, most_spilled=64)


def test_mla_does_not_spill():
    assert_compiles_cleanly(HOPPER_SOURCE, choose(sizes_of("mla"), **FEATURES["mla"]).constants)


def test_the_passes_around_the_kernel_compile():
    assert_compiles_cleanly(MASK_SUMMARY_SOURCE, {"MASK_T": torch.bfloat16})
    merge = {"T": torch.bfloat16, "PART_T": torch.float32, "RUN": 4, "REMAINDERS": True}
    assert_compiles_cleanly(MERGE_SOURCE, merge)


def test_every_entry_of_the_table_fits_the_gpu():
    dims, switch = range(8, 257, 8), (False, True)
    for head_dim, value_dim, *rest in itertools.product(dims, dims, (1, 7), switch, switch):
        for tiling in tiles.table(head_dim, value_dim, *rest):
            assert tiling.shared_bytes(head_dim, value_dim) <= 227 * 1024
            accumulators = value_dim // 2 + tiling.keys // 2 + tiling.overlap * tiling.keys // 4
            assert accumulators <= {64: 208, 128: 208, 192: 128, 256: 80}[tiling.rows]
        for tiling in tiles.int8_table(head_dim, value_dim, *rest[:2]):
            assert tiling.shared_bytes(head_dim, value_dim) <= 227 * 1024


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
    launches = plan_launches(Inputs(q, q, q), sizes_of(name), Options(0.1, **options), 132)
    ranges = [rows for rows, _ in launches]
    assert len({kernel.source for _, kernel in launches}) == 1
    assert [len(rows) for rows in ranges] == lengths
    assert [row for rows in ranges for row in rows] == list(range(sum(lengths)))
