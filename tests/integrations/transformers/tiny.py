"""Makes a small model of any transformers type, with random weights, and inputs that it takes."""

import copy
import inspect
import itertools

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 65_000_000
TOKENS, VOCABULARY = 24, 200

# Configurations have many names for one size.
SIZES = {
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk top_k_experts "
    "index_n_heads index_num_heads moe_k enc_layers",
    4: "num_local_experts num_experts n_routed_experts moe_num_experts",
    64: "intermediate_size moe_intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff "
    "n_inner ffn_hidden_size mlp_dim shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size image_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size entity_vocab_size",
    8: "prediction_length sliding_window index_topk attention_chunk_size local_attention",
    1: "n_shared_experts n_group topk_group first_k_dense_replace",
}
WIDTHS = {
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads",
    16: "head_dim d_kv kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim",
    32: "q_lora_rank kv_lora_rank o_lora_rank global_head_dim index_head_dim",
    64: "hidden_size d_model n_embd embed_dim emb_dim dim word_embed_proj_dim embedding_size "
    "projection_dim out_hidden_size",
    2: "num_key_value_heads num_kv_heads o_groups",
}

# Some default configurations leave these out, and then make no model.
NEEDED = {
    *("head_dim", "num_key_value_heads", "vocab_size", "prediction_length", "attn_layer_indices"),
    *("n_routed_experts", "num_experts_per_tok", "n_shared_experts", "moe_intermediate_size"),
}


def _by_name(*tables):
    return {name: size for t in tables for size, names in t.items() for name in names.split()}


_NARROW = _by_name(SIZES, WIDTHS)
# In the order in which they are tried.
RECIPES = [
    _NARROW,
    _NARROW | {"num_key_value_heads": 4},
    _NARROW | {"num_hidden_layers": 6},
    _NARROW | {"num_experts_per_tok": 1},
    # Hybrid models may have no attention among their first layers.
    _NARROW | {"layer_types": ["linear_attention", "full_attention"], "attn_layer_indices": [1]},
    # Head dims and rotary sections stay as they are.
    _by_name(SIZES) | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2},
    _by_name(SIZES),
    _by_name({2: SIZES[2]}),
    {},
]


def model_types():
    return sorted(
        {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    )


def configs(model_type, **changes):
    """Smaller forms of the default configuration, of which some may not make a model."""
    default = transformers.AutoConfig.for_model(model_type)
    for recipe in RECIPES:
        try:
            yield type(default)(**_shrunk(default, recipe) | changes)
        except Exception:
            continue


def _shrunk(config, recipe):
    values = config.to_dict()
    changes = {
        name: size
        for name, size in recipe.items()
        if name in values
        and (type(values[name]) is type(size) or (values[name] is None and name in NEEDED))
        and values[name] != 0
    }
    if "vocab_size" in changes:
        ids = [n for n, value in values.items() if n.endswith("_token_id") and value is not None]
        changes |= dict.fromkeys(ids, 1)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            changes[name] = {"model_type": part.model_type, **_shrunk(part, recipe)}
    return changes


def build(config, implementation):
    """With a head for generation, where the type has one."""
    for auto in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel"):
        if type(config) in (auto := getattr(transformers, auto))._model_mapping and (
            config.is_encoder_decoder is not True or "Causal" not in auto.__name__
        ):
            break
    own = copy.deepcopy(config)
    return auto.from_config(own, attn_implementation=implementation, dtype=torch.float32).eval()


def randomised(config):
    """An eager model whose weights are large enough for attention to matter."""
    with torch.device("meta"):
        count = sum(weight.numel() for weight in build(config, "eager").parameters())
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count:,} parameters")
    model = build(config, "eager")
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data.normal_(1, 1)
        elif weight.is_floating_point() and weight.dim() > 1 and weight.shape[-1] > 1:
            fan_in = weight[0].numel() if weight.dim() > 3 else weight.shape[-1]
            weight.data.normal_(0, fan_in**-0.5)
    return model


def inputs(model):
    """Guesses from the names of `forward`'s parameters, the fullest first."""
    config, names = model.config, inspect.signature(model.forward).parameters

    def size(keys, default):
        parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
        found = (getattr(part, key, None) for key in keys.split() for part in parts)
        return next((x if type(x) is int else x[0] for x in found if x), default)

    side, mels = size("image_size", 64), size("num_mel_bins input_feat_per_channel", 80)
    image, frames = (size("num_channels", 3), side, side), size("num_frames", 2)
    tokens = torch.randint(5, 90, (2, min(TOKENS, size("max_position_embeddings", TOKENS))))
    shapes = {
        "pixel_values": [image, (frames, *image), (3, 224, 224)],
        "pixel_values_videos": [(frames, *image)],
        "input_values": [(4000,), (1, 4000), (size("max_length", 100), mels)],
        "input_features": [
            (mels, 2 * size("max_source_positions", 50)),
            (100, mels),
            (100, 160),
            (1, 1001, 64),
        ],
        "past_values": [(size("context_length", 32), size("num_input_channels", 1))],
    }
    text = {"input_ids": tokens} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": tokens[:, :9]} if "decoder_input_ids" in names else {}
    others = [
        {name: torch.randn(2, *shape)} for name in shapes if name in names for shape in shapes[name]
    ]
    for grid in {"grid_thw", "image_grid_thw"} & set(names):  # An image as a list of patches.
        patch = 3 * size("patch_size", 14) ** 2
        name = "pixel_values" if "pixel_values" in names else "hidden_states"
        others += [
            {name: torch.randn(32, frames * patch), grid: torch.tensor([[1, 4, 4]] * 2)}
            for frames in (2, 1)
        ]
    if "qformer_input_ids" in names:
        text["qformer_input_ids"] = tokens
    if "bbox" in names:
        text["bbox"] = torch.zeros(*tokens.shape, 4, dtype=torch.long)
    for other, own in itertools.product([*others, {}], [text, {}]):
        if other or own:
            yield other | own | decoder
