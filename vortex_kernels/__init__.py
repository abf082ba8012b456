"""JIT-compiled CUDA kernels for PyTorch."""

from vortex_kernels import probes
from vortex_kernels._version import __version__
from vortex_kernels.checking.comparison import compare
from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.evaluation import evaluate
from vortex_kernels.inspection import profile, sanitize
from vortex_kernels.integrations import notebook as _notebook
from vortex_kernels.integrations import torch_flash as _torch_flash
from vortex_kernels.integrations.distributed import sequence_parallel_attention
from vortex_kernels.integrations.model_new import ModelNew
from vortex_kernels.integrations.sdpa import override_sdpa, sdpa
from vortex_kernels.jit import Template
from vortex_kernels.jit.background import wait_for_builds
from vortex_kernels.jit.extension import load, load_inline, override_load_inline
from vortex_kernels.jit.tuning import autotune
from vortex_kernels.ops.attention import (
    append_to_cache,
    attention,
    attention_varlen,
    create_block_mask,
    flex_attention,
    flex_source,
    merge_attention,
    mla_attention,
    mla_decode,
    paged_attention,
    select_keys,
    sparse_mla,
    tune_attention,
    write_to_cache,
)
from vortex_kernels.ops.mla import concat_mla_absorb_q, concat_mla_k
from vortex_kernels.startup.vortex_stand_ins import override_flash_attn

__all__ = [
    "CompileError",
    "ModelNew",
    "Template",
    "UnsupportedInput",
    "__version__",
    "append_to_cache",
    "attention",
    "attention_varlen",
    "autotune",
    "compare",
    "concat_mla_absorb_q",
    "concat_mla_k",
    "create_block_mask",
    "evaluate",
    "flex_attention",
    "flex_source",
    "load",
    "load_inline",
    "merge_attention",
    "mla_attention",
    "mla_decode",
    "override_flash_attn",
    "override_load_inline",
    "override_sdpa",
    "paged_attention",
    "probes",
    "profile",
    "sanitize",
    "sdpa",
    "select_keys",
    "sequence_parallel_attention",
    "sparse_mla",
    "tune_attention",
    "wait_for_builds",
    "write_to_cache",
]

load_ipython_extension = _notebook.register  # What `%load_ext vortex_kernels` calls.
_torch_flash.register()  # By name only: nothing changes until it is activated.
