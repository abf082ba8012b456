"""The copies of DeepSeek's multi-head latent attention."""

from vortex_kernels.ops.mla.concat import concat_mla_absorb_q, concat_mla_k

__all__ = ["concat_mla_absorb_q", "concat_mla_k"]
