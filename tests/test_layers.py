"""Imports point one way, and importing does no work."""

import ast
import graphlib

import pytest

from tests.support import ROOT, run_python

PACKAGE = ROOT / "vortex_kernels"
LAYERS = [
    "cli",
    "bench",
    "integrations",
    "probes",
    "ops",
    "jit",
    "checking",
    "timing",
    "tables",
    "tracing",
    "torch_private",
    "log",
    "errors",
    "_version",
]


def imported(path):
    """The dotted names that a file imports from the package, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("vortex_kernels."))


def imported_layers(path):
    return {name.split(".")[1] for name in imported(path)}


def test_every_module_is_in_a_layer():
    found = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert found == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    for path in [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]:
        assert set(imported_layers(path)) <= set(LAYERS[LAYERS.index(layer) :]), path


def test_there_is_no_import_circle():
    def module(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    files = {module(path): path for path in PACKAGE.rglob("*.py")}
    graph = {
        name: {each if each in files else each.rpartition(".")[0] for each in imported(path)}
        for name, path in files.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(files)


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
