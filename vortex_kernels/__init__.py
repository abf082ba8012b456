from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import Template
