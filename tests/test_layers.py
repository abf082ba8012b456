"""Imports point one way, and importing does no work."""

import ast

import pytest

from tests.support import ROOT, run_python

PACKAGE = ROOT / "vortex_kernels"
LAYERS = [
    "cli",
    "integrations",
    "bench",
    "probes",
    "ops",
    "jit",
    "checking",
    "timing",
    "tables",
    "errors",
    "_version",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, _, rest = name.partition(".")
            if package == "vortex_kernels":
                yield rest.partition(".")[0]


def test_every_module_is_in_a_layer():
    found = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert found == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    for path in [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]:
        assert set(imported_layers(path)) <= set(LAYERS[LAYERS.index(layer) :]), path


def test_importing_touches_neither_cuda_nor_the_cache(cache):
    script = """
import os, sys, torch
def refuse(*_): raise AssertionError("CUDA was touched")
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
import vortex_kernels, vortex_kernels.cli
assert "torch.utils.cpp_extension" not in sys.modules
"""
    run_python("-c", script)
    assert not cache.exists()
