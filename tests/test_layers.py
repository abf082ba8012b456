"""Imports point one way, and importing does no work."""

import ast
import collections
import graphlib
import re

import pytest

from tests.support import ROOT, run_python
from vortex_kernels.ops import attention

PACKAGE = ROOT / "vortex_kernels"
LAYERS = [
    "cli",
    "bench",
    "startup",
    "integrations",
    "evaluation",
    "inspection",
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

ATTENTION, CUDA = PACKAGE / "ops/attention", ROOT / "kernels_cu/attention"
ATTENTION_LAYERS = ["api", "operators", "planning", "kernels", "reference", "call", "variants"]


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


def imported_from_attention(path):
    return {name.split(".")[3] for name in imported(path) if ".ops.attention." in name}


def test_attentions_imports_point_down():
    files = [path for path in ATTENTION.rglob("*.py") if path != ATTENTION / "__init__.py"]
    for path in files:
        own = ATTENTION_LAYERS.index(path.relative_to(ATTENTION).parts[0])
        assert imported_from_attention(path) <= set(ATTENTION_LAYERS[own:]), path


def test_integrations_know_attention_by_its_api_alone():
    for path in PACKAGE.glob("integrations/**/*.py"):
        assert imported_from_attention(path) <= {"api", *attention.__all__}, path


def test_no_folder_of_attentions_passes_12_files():
    files = [*ATTENTION.rglob("*.py"), *CUDA.rglob("*.cu*")]
    assert max(collections.Counter(path.parent for path in files).values()) <= 12


def test_the_common_cuda_knows_no_source_of_keys():
    for path in (CUDA / "common").iterdir():
        assert not re.search(r'PAGED|#include "\w*[./]*/', path.read_text()), path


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
