import itertools
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import assert_matches, check, exact, random_qkv
from tests.ops.attention.problems import choose, problem_of
from vortex_kernels.cli import main
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Trial, Tuning
from vortex_kernels.ops.attention.call.gpus import H100
from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors
from vortex_kernels.ops.attention.kernels import KERNELS, kernel_for
from vortex_kernels.ops.attention.kernels.hopper import HopperLatent, Short
from vortex_kernels.ops.attention.kernels.needs import needs_of
from vortex_kernels.ops.attention.planning import forward
from vortex_kernels.ops.attention.planning.selection import choice, cost_model, saved
from vortex_kernels.timing import Time

pytestmark = pytest.mark.usefixtures("tuning_folder", "fresh_plans")

UNUSUAL = {"TILE_ROWS": 128, "TILE_KEYS": 96, "OVERLAP": True, "TAKE_TURNS": True, "SPLITS": 1}
KEY = (
    "exact bfloat16 batch=2 heads=4 kv_heads=4 query_len=200 key_len=200 head_dim=64 value_dim=64 "
    "right=0"
)


def store(gpu, constants):
    trials = (Trial(constants, Time(1, 1, 1)),)
    records.remember(KEY, Tuning("attention", KEY, gpu, constants, trials, True))


def recall(gpu="GPU", mask=None, queries=200, **options):
    problem = problem_of(
        *random_qkv("cpu", queries=queries), mask, H100, **{"causal": True} | options
    )
    config = saved.recall(gpu, kernel_for(problem), problem)
    return config and saved.constants(config)


def test_a_result_serves_its_own_problem_only():
    store("GPU", UNUSUAL)
    assert recall() == recall(causal="top_left", return_lse=True) == UNUSUAL
    assert recall(static=True) is None  # The kernel for short sequences takes its place.
    mask = torch.ones(200, dtype=torch.bool)
    for other in (
        *(
            {"gpu": "other"},
            {"queries": 201},
            {"causal": False},
            {"window": (5, 0)},
            {"mask": mask},
        ),
        *({"softcap": 1.0}, {"precision": "int8"}),
    ):
        assert recall(**other) is None, other


def test_version_1_of_the_file_opens_whole_and_is_used(tuning_folder):
    # Written by `vortex-kernels tune 4k` on an H100. Every later release must open it.
    text = Path(__file__).with_name("tuning_v1.json").read_text()
    tuning_folder.mkdir()
    (tuning_folder / "NVIDIA-H100-80GB-HBM3.json").write_text(text)
    gpu, qkv = "NVIDIA H100 80GB HBM3", torch.empty(()).bfloat16().expand(3, 4, 16, 4096, 128)
    problem = problem_of(*qkv, gpu=H100)
    found = records.recall(gpu, saved.key(problem))
    assert saved.lengths(gpu) == {(4096, 4096)}
    assert len(found.trials) == 15 and all(trial.time for trial in found.trials)
    assert (found.constants["TILE_ROWS"], found.constants["TILE_KEYS"]) == (192, 64)
    for each in (problem, problem_of(*qkv, gpu=H100, static=True)):
        assert saved.constants(saved.recall(gpu, kernel_for(each), each)) == found.constants


@pytest.mark.parametrize("edit", [{"TILE_ROWS": 100}, {"SPLITS": 10**6}, {"MASK": True}])
def test_a_file_cannot_ask_for_tiles_that_were_never_offered(edit):
    store("GPU", UNUSUAL | edit)
    assert recall() is None


def test_alternatives_are_distinct_fit_and_start_with_the_tables_choice():
    dims, switch = range(8, 257, 24), (False, True)
    tuned = [kernel for kernel in KERNELS if not isinstance(kernel, HopperLatent | Short)]
    for dim, value_dim, queries, extra, kernel in itertools.product(
        dims, dims, (1, 4096), switch, tuned
    ):
        sizes = Sizes(1, 8, 2, queries, 4096, dim, value_dim)
        problem = choose(sizes, softcap=1.0 if extra else None).problem
        configs, needs = cost_model.alternatives(kernel, problem), needs_of(problem)
        assert len(own := cost_model.choose(kernel, problem)) == 2 or own == (configs[0],)
        assert len({str(saved.constants(config)) for config in configs}) == len(configs) > 1
        assert all(kernel.shared_bytes(each.tiling, needs) <= 227 * 1024 for each in configs)


def test_build_adds_the_tuned_kernel(capsys):
    store("Some GPU", UNUSUAL)
    assert main(["build", "2,4,200,64", "--causal", "--arch", "sm_90a"]) == 0
    sources = [path.replace("module.so", "source.cu") for path in capsys.readouterr().out.split()]
    sources = [path for path in sources if "backward" not in path]
    assert sorted("TILE_KEYS = 96;" in Path(path).read_text() for path in sources) == [False, True]


def test_refusals(capsys):
    with pytest.raises(vk.UnsupportedInput, match="q is on cpu; accepted for tuning"):
        vk.tune_attention(*random_qkv("cpu"))
    assert main(["tune", "4k", "1,2,3"]) == 1
    assert "'1,2,3' is not a shape" in capsys.readouterr().err


@pytest.mark.hopper
def test_attention_and_model_new_use_a_stored_result(launched):
    store(torch.cuda.get_device_name(), UNUSUAL)
    qkv = random_qkv("cuda")
    vk.attention(*(x[:, :, 1:] for x in qkv), causal=True)  # Of the same class, but not tuned.
    assert launched.pop()[1]["TILE_KEYS"] != 96
    check(*qkv, causal=True)
    assert_matches(vk.ModelNew(causal=True)(*qkv), None, *qkv, causal=True)
    assert {(c["TILE_ROWS"], c["TILE_KEYS"], c["TAKE_TURNS"]) for _, c in launched} == {
        (128, 96, True)
    }


PROBLEMS = {
    "causal": ({"queries": 500, "dim": 64}, {"causal": True}),
    "masked": ({"queries": 300, "keys": 441, "dim": 128}, {"mask": True}),
    "decode": ({"queries": 1, "keys": 5000, "kv_heads": 1, "dim": 128}, {}),
    "int8": ({"queries": 500, "dim": 128}, {"causal": True, "precision": "int8"}),
}


@pytest.mark.hopper
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.halved
def test_every_alternative_is_right_and_the_winner_is_used(name, launched):
    shape, given = PROBLEMS[name]
    qkv = random_qkv("cuda", **shape)
    if "mask" in given:
        given = {"mask": torch.rand(300, 441, device="cuda") < 0.7}
    vk.attention(*qkv, **given)  # Its plan must not outlive the tuning.
    found = vk.tune_attention(*qkv, **given)
    assert len(found.trials) > 1 and all(trial.time for trial in found.trials), found
    launched.clear()
    vk.attention(*qkv, **given)
    shared = ("TILE_ROWS", "TILE_KEYS", "OVERLAP", "TAKE_TURNS")
    assert [launched[0][1][n] for n in shared] == [found.constants[n] for n in shared]

    maths = {name: value for name, value in given.items() if name != "precision"}
    usual = choice.choose(problem_of(*qkv, **given))
    for config in cost_model.alternatives(usual.kernel, usual.problem):
        run = forward.bind(usual.with_config(config), qkv[0].device)
        out, _ = run(Tensors(*qkv, given.get("mask")))
        if usual.problem.options.precision == "exact":
            assert_matches(out, None, *qkv, **maths)
        else:
            expected = exact(*qkv, **maths)[0]
            assert (out - expected).norm() < 0.043 * expected.norm()


@pytest.mark.hopper
def test_the_command(capsys):
    assert main(["tune", "2,4,5000,128", "--kv-heads=1", "--query-len=1"]) == 0
    assert "winner" in capsys.readouterr().out
    problem = problem_of(*random_qkv("cuda", **PROBLEMS["decode"][0]))
    assert saved.recall(torch.cuda.get_device_name(), kernel_for(problem), problem)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_kernel_can_be_tuned(each_kernel, launched, dtype):
    qkv = random_qkv(each_kernel, dtype=dtype)
    found = vk.tune_attention(*qkv)
    assert len(found.trials) > 1 and all(trial.time for trial in found.trials), found
    launched.clear()
    check(*qkv)
    assert all(launched[0][1][n] == found.constants[n] for n in ("TILE_ROWS", "TILE_KEYS"))
