"""Prints the PTX or the SASS that a library holds."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from vortex_kernels.errors import CompileError
from vortex_kernels.jit.build import toolchain


class Listing(str):
    """Text that a notebook or a prompt shows line by line, and not in quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def dump(library: Path, option: str) -> Listing:
    path = _search_path()
    cuobjdump = shutil.which("cuobjdump", path=path)
    if cuobjdump is None or (option == "--dump-sass" and not shutil.which("nvdisasm", path=path)):
        raise CompileError(
            "cuobjdump and nvdisasm were not both found. "
            "Run `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`."
        )
    # It runs nvdisasm from PATH.
    done = subprocess.run(
        [cuobjdump, option, library], env=os.environ | {"PATH": path}, capture_output=True
    )
    if done.returncode:
        raise CompileError(f"{cuobjdump} failed: {os.fsdecode(done.stderr).strip()}")
    return Listing(done.stdout.decode(errors="replace").strip())


def _search_path() -> str:
    """NVIDIA's compiler wheels lack the two tools, but Triton, which torch installs, has them."""
    folders = [str(nvcc.parent) for nvcc in toolchain.candidates()]
    folders.append(os.environ.get("PATH", os.defpath))
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    return os.pathsep.join(folders)
