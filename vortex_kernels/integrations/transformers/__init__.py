"""`attn_implementation="vortex"` for Hugging Face transformers."""

from vortex_kernels.integrations.transformers.registration import register

__all__ = ["register"]
