"""`attn_implementation="vortex"`, and sparse MLA, for Hugging Face transformers."""

from vortex_kernels.integrations.transformers.registration import register
from vortex_kernels.integrations.transformers.sparse_models import use_sparse_mla

__all__ = ["register", "use_sparse_mla"]
