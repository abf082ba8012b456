"""Changes a model with DeepSeek's sparse attention so that its layers run `sparse_layer.attend`."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.transformers.sparse_layer import Family, attend

# `attend` restates these versions' layers. In any other, a layer may compute something else.
VERSIONS = (5, 17), (5, 27)
# Each model type has the rotary function of its indexer, and whether its layers share indices.
_FAMILIES = {
    "deepseek_v32": ("apply_rotary_pos_emb", False),
    "glm_moe_dsa": ("apply_rotary_pos_emb_interleave", True),
}
_BODIES = "DeepseekV32Model", "GlmMoeDsaModel"


def use_sparse_mla(model: torch.nn.Module) -> None:
    """Makes a `deepseek_v32` or `glm_moe_dsa` model call `select_keys` and `sparse_mla`, in place.

    It then builds no mask and never expands K and V. Its weights and their names do not change.
    """
    import transformers
    from packaging.version import Version  # transformers brings it.

    if not VERSIONS[0] <= Version(transformers.__version__).release[:2] <= VERSIONS[1]:
        first, last = (".".join(map(str, each)) for each in VERSIONS)
        raise UnsupportedInput(
            f"transformers is {transformers.__version__}; accepted: {first} to {last}"
        )
    modules: Any = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    bodies = [x for x in modules if type(x).__name__ in _BODIES and _is_theirs(x)]
    if not bodies:
        raise UnsupportedInput(
            f"model is a {type(model).__name__}; accepted: transformers' own "
            f"{' or '.join(_FAMILIES)}, or a module that holds one"
        )
    for body in bodies:
        if not hasattr(body, "uses_sparse_mla"):
            _change(body)
    for owner in modules:
        if isinstance(owner, transformers.GenerationMixin) and owner.base_model in bodies:
            owner.create_masks_for_generate = _mask_for_static_cache  # type: ignore[attr-defined]


def _is_theirs(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def _change(body: Any) -> None:
    source = sys.modules[type(body).__module__]
    indexer_rotary, shares = _FAMILIES[body.config.model_type]
    family = Family(source.apply_rotary_pos_emb_interleave, getattr(source, indexer_rotary), shares)
    for block in body.layers:
        layer = block.self_attn
        # accelerate's hook, which brings the weights to their device, calls `_old_forward`.
        name = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
        setattr(layer, name, functools.partial(attend, family, layer))
    names = tuple(inspect.signature(type(body).forward).parameters)[1:]
    body.register_forward_pre_hook(functools.partial(_keep_the_mask, names), with_kwargs=True)
    body.uses_sparse_mla = True


def _keep_the_mask(names: tuple[str, ...], body: Any, arguments: Any, keywords: Any) -> Any:
    """Returns a model's arguments with the mask in a dict, which its layers then get as it is."""
    keywords, config = dict(zip(names, arguments, strict=False)) | keywords, body.config
    mask = keywords.get("attention_mask")
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2):
        raise UnsupportedInput("attention_mask is not [batch, keys]; accepted: that, or None")
    if keywords.get("output_attentions", config.output_attentions):
        raise UnsupportedInput("output_attentions is True, but sparse_mla keeps no weights")
    if keywords.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise UnsupportedInput("is_causal is False; accepted with use_sparse_mla: True")
    return (), keywords | {"attention_mask": dict.fromkeys(config.layer_types, mask)}


def _mask_for_static_cache(attention_mask: Any, inputs_embeds: Any, **others: Any) -> Any:
    """Returns the padding mask at the cache's full length, so that one graph serves every step."""
    if attention_mask is None:
        return None
    cache: Any = others.get("cache", others.get("past_key_values"))
    length, _ = cache.get_mask_sizes(inputs_embeds.shape[1], 0)
    return torch.nn.functional.pad(attention_mask, (0, length - attention_mask.shape[1]))
