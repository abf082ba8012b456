"""torch's DLPack exchange table, through which native code here reads tensors and streams."""

from __future__ import annotations

import ctypes

import torch

from vortex_kernels.errors import CompileError

_MAJOR_VERSION = 1  # The one whose layout kernels_cu/python/abi.cuh declares.


def exchange_table() -> int:
    """Returns the table's address. Raises `CompileError` if its layout is not the one we know."""
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = read(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = pointer_in(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    if (major := ctypes.c_uint32.from_address(table).value) != _MAJOR_VERSION:
        raise CompileError(
            f"torch {torch.__version__} exchanges tensors by DLPack version {major}, and this "
            f"vortex_kernels reads version {_MAJOR_VERSION}; upgrade vortex_kernels"
        )
    return table
