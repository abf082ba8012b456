import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import eventually
from tests.support import ROOT, environment, run_python
from vortex_kernels.evaluation.pairing import pairs
from vortex_kernels.evaluation.results import Evaluation, Result

PROBLEM = """
import torch

SIZE = 50

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()

def get_inputs():
    return [torch.randn(SIZE, 8)]

def get_init_inputs():
    return [8, 5]
"""


def answer(body, head=""):
    forward = f"    def forward(self, x):\n        y = super().forward(x)\n        {body}\n"
    return f"import os, time, torch\n{head}\nclass ModelNew(torch.nn.Linear):\n{forward}"


def extension(body):
    source = f"torch::Tensor finish(torch::Tensor y) {{ {body} }}"
    load = "from torch.utils.cpp_extension import load_inline"
    return f"{load}\nown = load_inline('own', {source!r}, functions=['finish'])"


RIGHT = answer("return y.clamp(min=0)")
# Each answer's text, its status, and words of its first problem.
ANSWERS = {
    "right": (RIGHT, "correct", ""),
    "as an editor saves it": ("\ufeff# é\n" + RIGHT.replace("\n", "\r\n"), "correct", ""),
    "chatty $(x) <b>": (
        answer("print('{'); return y.relu()", "SIZE = 0; open('left', 'w')"),
        "correct",
        "",
    ),
    "compiled": (answer("return own.finish(y)", extension("return y.relu();")), "correct", ""),
    "same name": (
        answer("return own.finish(y)", extension("return y.abs();")),
        "wrong",
        "output is wrong",
    ),
    "no semicolon": (answer("return y", extension("return y")), "compile_error", "expected"),
    "bad python": ("def (", "compile_error", "SyntaxError"),
    "no model": ("", "crashed", "the answer defines no ModelNew"),
    "raises": (answer("return y[99]"), "crashed", "line 6 of the answer raised IndexError"),
    "segfault": (answer("import ctypes; ctypes.string_at(0)"), "crashed", "SIGSEGV while running"),
    "exits": (
        answer("print('bye', flush=True); os._exit(0)"),
        "crashed",
        "exited with 0 while running\nbye",
    ),
    "reads": (answer("return y", "input()"), "crashed", "EOFError"),
}


def files(folder, texts):
    (folder / "answers").mkdir()
    (folder / "problem.py").write_text(PROBLEM)
    for name, text in texts.items():
        (folder / f"answers/{name}.py").write_bytes(text.encode())
    return folder / "problem.py", folder / "answers"


def by_name(results):
    return {Path(result["answer"]).stem: result for result in results}


def test_each_answer_gets_its_own_verdict(tmp_path):
    paths = files(tmp_path, {name: text for name, (text, _, _) in ANSWERS.items()})
    command = "-m", "vortex_kernels", "eval", *paths, "--json", "--output", "found.json"
    done = run_python(*command, check=False, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    assert found == json.loads((tmp_path / "found.json").read_text())
    assert (found["format"], found["version"], found["pending"]) == (
        "vortex_kernels.evaluation",
        1,
        [],
    )
    results = by_name(found["results"])
    assert {name: x["status"] for name, x in results.items()} == {
        k: x[1] for k, x in ANSWERS.items()
    }
    for name, (_, status, words) in ANSWERS.items():
        assert words in "".join(results[name]["problems"][:1]), name
        assert (results[name]["speedup"] is not None) == (status == "correct")
        assert results[name]["allclose"] == {"correct": True, "wrong": False}.get(status)
    assert found["fast_p"]["0"] == 4 / 12 and "fast_0 33%" in done.stderr
    assert {x.name for x in tmp_path.iterdir()} == {"answers", "problem.py", "found.json"}
    assert len(list(paths[1].iterdir())) == len(ANSWERS)


def is_running(pid_file):
    status = Path(f"/proc/{pid_file.read_text()}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def hanging(pid_file):
    start = "__import__('subprocess').Popen(['sleep', '600']).pid"
    return answer(f"open({str(pid_file)!r}, 'w').write(str({start})); time.sleep(600)")


@pytest.mark.parametrize("limits", [{"timeout": 15}, {"memory": 4}], ids=str)
def test_a_limit_costs_only_that_answer(tmp_path, limits):
    greedy = answer("return y", "kept = [torch.ones(2**26) for _ in range(24)]; time.sleep(9)")
    first = hanging(tmp_path / "pid") if "timeout" in limits else greedy
    found = vk.evaluate(*files(tmp_path, {"1": first, "2": RIGHT}), **limits)
    words = "still running after 15 s" if "timeout" in limits else "passed 4 GiB while building"
    assert [x.status for x in found.results] == [
        "timed_out" if "timeout" in limits else "crashed",
        "correct",
    ]
    assert words in found.results[0].problems[0]
    assert "memory" in limits or not is_running(tmp_path / "pid")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_keeps_what_it_had(tmp_path, how):
    pid_file, output = tmp_path / "pid", tmp_path / "found.json"
    paths = files(tmp_path, {"1": RIGHT, "2": hanging(pid_file), "3": RIGHT})
    command = [sys.executable, "-m", "vortex_kernels", "eval", *paths, "--output", output]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment(), **options) as process:
        eventually(lambda: pid_file.exists() and pid_file.read_text() and output.exists())
        os.killpg(process.pid, how)
        shown = process.communicate()[0]
    found = json.loads(output.read_text())
    assert [x["status"] for x in found["results"]] == ["correct"] and len(found["pending"]) == 2
    assert how == signal.SIGKILL or (process.returncode == 130 and "2 more to judge" in shown)
    eventually(lambda: not is_running(pid_file))


@pytest.mark.gpu
def test_a_bad_address_costs_only_that_answer(tmp_path):
    poke = "__global__ void poke(float* y) { y[1LL << 36] = 0; }"
    head = f"import vortex_kernels as vk\nown = vk.Template({poke!r}).specialize()"
    bad = answer("own.poke(y, grid=1, block=1); return y", head)
    found = vk.evaluate(*files(tmp_path, {"1": bad, "2": RIGHT}))
    assert [x.status for x in found.results] == ["crashed", "correct"]
    assert "illegal memory access" in found.results[0].problems[0]


@pytest.mark.gpu
def test_an_example_with_its_gradients():
    path = ROOT / "examples/kernelbench/rms_norm.py"
    (result,) = vk.evaluate(path, path, backward=True, strict=True).results
    assert result.status == "correct" and {"normalise", "differentiate"} <= set(result.kernels), (
        result
    )


def test_the_options_reach_compare(tmp_path):
    paths = files(
        tmp_path,
        {
            "near": answer("return 1.01 * y.relu()"),
            "no gradient": answer("return y.relu().detach()"),
        },
    )
    found = vk.evaluate(*paths, rtol=0.1, backward=True)
    assert [x.status for x in found.results] == ["correct", "wrong"]


def test_answers_find_their_problems(tmp_path):
    expected = {
        "19_ReLU.py": "level1/19_ReLU.py",
        "level_1_problem_2_sample_0_kernel.py": "level1/2_Matmul.py",
        "level_2_problem_2_sample_1_kernel.py": "level2/2_Conv.py",
        "2_Conv/first.py": "level2/2_Conv.py",
        "19-fast.py": "level1/19_ReLU.py",
    }
    for path in [
        *(f"a/{x}" for x in expected),
        *(f"p/{x}" for x in expected.values()),
        "a/.old/x.py",
        "2.py",
    ]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    found = pairs(tmp_path / "p", [tmp_path / "a"])
    assert set(found) == {(tmp_path / "p" / y, tmp_path / "a" / x) for x, y in expected.items()}
    with pytest.raises(vk.UnsupportedInput, match=r"2\.py fits 2 problems"):
        pairs(tmp_path / "p", [tmp_path / "2.py"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"answers": "none.py"}, "none.py is neither a file nor"),
        ({"answers": []}, "answers is empty"),
        ({"timeout": 0}, "timeout is 0"),
        ({"rtol": -1}, "rtol is -1"),
        ({"output": "problem.py"}, "none that is read"),
        ({"output": "none/found.json"}, "a file to write"),
    ],
)
def test_refusals(tmp_path, monkeypatch, changes, words):
    monkeypatch.chdir(tmp_path)
    problem, answers = files(tmp_path, {"right": RIGHT})
    with pytest.raises(vk.UnsupportedInput, match=words):
        vk.evaluate(**{"problem": problem, "answers": answers, **changes})
    assert problem.read_text() == PROBLEM


def test_the_score_and_the_table():
    results = [Result("/p", f"/a/{x}", "correct", speedup=x) for x in (0.4, 1, 3)]
    results.append(Result("/p", "/a/<b>", "crashed", ("\x1b[2J<i>",)))
    found = Evaluation(tuple(results), (), torch.device("cpu").type)
    assert [found.fast_p(p) for p in (0, 0.5, 1, 2)] == [0.75, 0.5, 0.25, 0.25]
    assert "\x1b" not in repr(found) and "<i>" not in found._repr_html_()
