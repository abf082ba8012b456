import pytest

from tests.jit.support import compiles
from tests.support import ROOT, run_python

EXPECTED = {
    "drop_in.py": "ModelNew matches SDPA",
    "compile_and_reuse.py": "second use: ",
    "deepseek_layer.py": "ModelNew matches Model",
}


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_runs_and_the_second_run_compiles_nothing(name, cache, tmp_path):
    first, second = (run_python(ROOT / "examples" / name, cwd=tmp_path) for _ in range(2))
    assert EXPECTED[name] in first.stdout
    assert compiles(first.stderr) == len(list(cache.rglob("module.so"))) <= 1
    assert compiles(second.stderr) == 0
