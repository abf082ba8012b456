import csv
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import random_qkv
from tests.ops.attention.problems import BIAS, PADDING, choose
from tests.support import same_bits
from vortex_kernels.ops.attention.call.tensors import Sizes

# The exact kernel's time over the 8-bit kernel's, as measured on an H100.
MEASURED = Path(__file__).with_name("int8_speedups.csv")
OPTIONS = {
    "": {},
    "pad": {"mask": PADDING},
    "bool": {"mask": BIAS._replace(dtype=torch.bool)},
    "bias": {"mask": BIAS},
    "softcap": {"softcap": 30.0},
    **{f"w{keys}": {"left": keys - 1} for keys in (1024, 2048, 4096)},
}


def takes_int8(sizes, **options):
    return choose(sizes, precision="auto", **options).problem.options.precision == "int8"


def test_it_takes_int8_only_where_that_measured_faster():
    speedups = {True: [], False: []}
    for *sizes, causal, option, speedup in list(csv.reader(MEASURED.read_text().splitlines()))[1:]:
        right = 0 if causal == "1" else None
        taken = takes_int8(Sizes(*map(int, sizes)), right=right, **OPTIONS[option])
        speedups[taken].append(float(speedup))
    assert min(speedups[True]) > 1.05
    assert sum(speedup > 1.25 for speedup in speedups[False]) <= 3


@pytest.mark.parametrize(("sequences", "expected"), [(2, True), (200, False)])
def test_packed_sequences_count_by_their_mean_length(sequences, expected):
    sizes = Sizes(sequences, 16, 16, 32_768, 32_768, 128, 128)
    assert takes_int8(sizes, packed_tokens=32_768) == expected


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_nothing_to_do(queries, keys):
    assert not takes_int8(Sizes(1, 1, 1, queries, keys, 64, 64))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("queries", "keys", "chosen"), [(8192, 8192, "int8"), (1, 8192, "exact"), (256, 256, "exact")]
)
def test_auto(queries, keys, chosen):
    q, k, v = random_qkv("cuda", 1, 16, queries=queries, keys=keys, dim=128)
    assert same_bits(vk.ModelNew(precision="auto")(q, k, v), vk.ModelNew(precision=chosen)(q, k, v))


@pytest.mark.parametrize("other", [{"arch": "sm_89"}, {"dtype": torch.float32}, {"portable": True}])
def test_auto_is_exact_where_no_gain_has_been_measured(other):
    sizes = Sizes(1, 16, 16, 16384, 16384, 128, 128)
    assert takes_int8(sizes) and not takes_int8(sizes, **other)


def test_auto_is_exact_on_the_cpu():
    q, k, v = random_qkv("cpu")
    assert same_bits(vk.attention(q, k, v, precision="auto"), vk.attention(q, k, v))
