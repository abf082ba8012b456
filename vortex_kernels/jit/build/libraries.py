"""Finds NVIDIA's libraries and their headers, in the toolkit or in pip's wheels."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from vortex_kernels.jit.build.folder import BuildFailed, Folder
from vortex_kernels.jit.build.toolchain import Toolkit

# Each library's name after `-l`, and how the names of its functions start.
_FUNCTIONS = {
    "cublas": r"cublas(?!Lt)[A-Z]",
    "cublasLt": r"cublasLt[A-Z]",
    "cudnn": r"cudnn[A-Z]",
    "cufft": r"cufft[A-Z]",
    "curand": r"curand(?:Create|Generate)",
    "cusolver": r"cusolver[A-Z]",
    "cusparse": r"cusparse[A-Z]",
    "nvrtc": r"nvrtc[A-Z]",
}
NAMES = (*_FUNCTIONS, "cuda")


def used_by(identifiers: Iterable[str]) -> set[str]:
    """The libraries whose functions a source names."""
    text = "\n".join(name for name in identifiers if name.startswith(("cu", "nv")))
    return {name for name, start in _FUNCTIONS.items() if re.search(f"^{start}", text, re.M)}


def cutlass_folders() -> tuple[Path, ...]:
    """Returns the folders of headers in pip's nvidia-cutlass, or none if that is not installed."""
    roots = (Path(entry, "cutlass_library/source") for entry in sys.path if os.path.isabs(entry))
    root = next((x.resolve() for x in roots if (x / "include/cute").is_dir()), None)
    return (root / "include", root / "tools/util/include") if root else ()


def header_folders(folder: Folder) -> list[str]:
    """Links to the wheels' headers, to be searched after all others."""
    return [folder.link(f"wheel_{i}", path) for i, path in enumerate(_in_wheels("include"))]


def link(names: Iterable[str], folder: Folder) -> dict[str, str]:
    """Lets `-L. -l<name>` find each, though a wheel holds it under its versioned name only.

    Returns the path of each under that name, for `load`.
    """
    paths = {}
    for name in names:
        if not (path := _find(name, folder.toolkit)):
            what = "NVIDIA's driver" if name == "cuda" else "the CUDA toolkit or NVIDIA's wheel"
            summary = f"lib{name}.so was not found. Install {what} that holds it."
            raise BuildFailed(summary, f"{summary}\n")
        folder.link(f"lib{name}.so", path)
        if name != "cuda":  # The driver is the system's to find, and must never be the stub.
            paths[path.name] = str(path)
    return paths


def load(paths: dict[str, str]) -> None:
    """Loads what `link` found. A copy that torch has loaded comes first, to share its handles."""
    for name, path in paths.items():
        for candidate in (name, *(str(each / name) for each in _in_wheels("lib")), path):
            with contextlib.suppress(OSError):  # Loading what needs it will name it.
                ctypes.CDLL(candidate)
                break


def _find(name: str, toolkit: Toolkit) -> Path | None:
    """The file with only the major version in its name, or else the stub of the driver's."""
    system = [*Path("/usr/lib").glob("*-linux-gnu"), Path("/usr/lib64"), *_on_library_path()]
    folders = [*_in_wheels("lib"), *toolkit.library_folders(), *system]
    paths = (path for folder in folders for path in folder.glob(f"lib{name}.so.*"))
    stubs = (path for folder in folders for path in folder.glob(f"stubs/lib{name}.so"))
    return next((x for x in paths if x.stem == f"lib{name}.so"), None) or next(stubs, None)


def _on_library_path() -> list[Path]:
    return [Path(x) for x in os.environ.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(x)]


def _in_wheels(kind: str) -> list[Path]:
    roots = (Path(entry, "nvidia") for entry in sys.path if os.path.isabs(entry))
    return [folder for root in roots for folder in sorted(root.glob(f"*/{kind}"))]
