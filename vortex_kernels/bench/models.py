"""Whole layers and models with random weights, on our kernels and on SDPA.

Most need transformers, diffusers or timm. Each checks its result, and that no call went to torch.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.bench import gpt, training
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, on_our_kernels, timed
from vortex_kernels.bench.shapes import document_lengths
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations import transformers as integration
from vortex_kernels.ops.attention.call.options import Precision

_PROMPT, _NEW_TOKENS = 1024, 16


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = module.partition(".")[0]
        raise UnsupportedInput(f"it needs pip install 'vortex-kernels[{extra}]'") from error


@torch.no_grad()
def _wan_block(precision: Precision, name: str, ceilings: Ceilings) -> Result:
    """One of the 30 in Wan 2.1's 1.3B model, on 81 frames of 480p."""
    wan = _optional("diffusers.models.transformers.transformer_wan")
    tokens, width, heads = 32_760, 1536, 12
    with torch.device("cuda"):
        block = wan.WanTransformerBlock(width, 8960, heads, cross_attn_norm=True).bfloat16()
        video, text, time = (torch.randn(1, n, width).bfloat16() for n in (tokens, 512, 6))
        angles = (7 * torch.rand(1, tokens, 1, width // heads // 2)).repeat_interleave(2, -1)
    theirs = functools.partial(block, video, text, time, (angles.cos(), angles.sin()))
    ours = functools.partial(on_our_kernels, name, theirs, precision)
    check_close(name, ours(), theirs(), precision)
    return timed(name, "the block with SDPA", timing.compare(ours, theirs))


def _llama() -> Any:
    """Eight layers of Llama 3 8B."""
    transformers = _optional("transformers")
    integration.register()
    config = transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=16_384,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _with(model: Any, implementation: str, work: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        model.config._attn_implementation = implementation
        return work()

    return run


def _check_llama(name: str, model: Any, logits: Callable[[], torch.Tensor]) -> None:
    ours = on_our_kernels(name, _with(model, "vortex", logits), "exact")
    check_close(name, ours, _with(model, "sdpa", logits)(), "model")


@torch.no_grad()
def _llama_prefill(name: str, ceilings: Ceilings) -> Result:
    model, prompt = _llama(), torch.randint(32_000, (1, 16_384), device="cuda")

    def prefill() -> torch.Tensor:
        return model(prompt, logits_to_keep=1).logits

    _check_llama(name, model, prefill)
    times = timing.compare(_with(model, "vortex", prefill), _with(model, "sdpa", prefill))
    return timed(name, 'attn_implementation="sdpa"', times)


@torch.no_grad()
def _llama_generation(lengths_seen: bool, name: str, ceilings: Ceilings) -> Result:
    """By the host's clock. Both sides keep plans for the key lengths that they have seen."""
    model, text = _llama(), torch.randint(32_000, (1, 4 * _PROMPT), device="cuda")
    prompt = text[:, :_PROMPT]

    def one_step() -> torch.Tensor:
        return model(prompt[:, -1:], past_key_values=model(prompt[:, :-1]).past_key_values).logits

    _check_llama(name, model, one_step)
    count = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}

    def generations() -> Callable[[], object]:
        lengths = (
            itertools.repeat(_PROMPT) if lengths_seen else itertools.count(2 * _PROMPT, _NEW_TOKENS)
        )
        return lambda: model.generate(
            text[:, : next(lengths)], do_sample=False, pad_token_id=0, **count
        )

    works = [_with(model, each, generations()) for each in ("vortex", "sdpa")]
    rounds = timing.race(works, 2 * timing.ROUNDS if lengths_seen else 1, on_gpu=False)
    return timed(name, 'attn_implementation="sdpa"', timing.Comparison.of(*rounds))


def _training_step(
    kind: str, settings: dict[str, Any], batch: int, length: int, name: str, ceilings: Ceilings
) -> Result:
    """Forward and backward in bf16, with the model's own dropout and no optimiser."""
    transformers = _optional("transformers")
    integration.register()
    config = transformers.AutoConfig.for_model(kind, **settings)
    task = _TASKS.get(kind, "CausalLM")
    with torch.device("cuda"):
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config).bfloat16()
        inputs = _training_inputs(name, config, batch, length)
    # "sdpa" would drop Gemma 2's softcap, and DeepSeek V4 refuses it.
    baseline = "eager" if kind in ("gemma2", "deepseek_v4") else "sdpa"

    def step() -> torch.Tensor:
        model.zero_grad()
        model(**inputs).loss.backward()
        return next(x.grad for x in model.parameters() if x.dim() > 1)

    ours, theirs = _with(model, "vortex", step), _with(model, baseline, step)
    model.eval()
    check_close(name, ours(), theirs(), "model")
    model.train()
    on_our_kernels(name, ours, "exact")
    return timed(name, f'attn_implementation="{baseline}"', timing.compare(ours, theirs, 5))


def _timm_step(kind: str, name: str, ceilings: Ceilings) -> Result:
    """Forward and backward at batch 64 under autocast, with no optimiser."""
    timm = _optional("timm")
    timm.layers.set_fused_attn(experimental=True)  # Or Swin would not call SDPA.
    model = timm.create_model(kind, drop_path_rate=0.0).cuda()
    images = torch.randn(64, 3, 224, 224, device="cuda")

    def theirs() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(images)
        logits.float().square().mean().backward()
        return model.patch_embed.proj.weight.grad

    ours = functools.partial(on_our_kernels, name, theirs, "exact")
    check_close(name, ours(), theirs(), "model")
    return timed(name, "the model with SDPA", timing.compare(ours, theirs, 5))


def _training_inputs(name: str, config: Any, batch: int, length: int) -> dict[str, Any]:
    if config.model_type == "vit":
        images = torch.randn(batch, 3, length, length).bfloat16()
        return {"pixel_values": images, "labels": torch.randint(2, (batch,))}
    text, places = torch.randint(config.vocab_size, (batch, length)), torch.arange(length)
    if config.model_type == "whisper":
        sounds = torch.randn(batch, config.num_mel_bins, 3000).bfloat16()
        return {"input_features": sounds, "labels": text, "use_cache": False}
    inputs: dict[str, Any] = {"input_ids": text, "labels": text}
    if config.model_type != "bert":
        inputs["use_cache"] = False
    if name in ("step-llama-padded", "step-bert"):
        inputs["attention_mask"] = places < torch.linspace(length / 2, length, batch)[:, None]
    if name == "step-llama-packed":
        inputs["position_ids"] = torch.cat([places[:n] for n in document_lengths(length)])[None]
    return inputs


_LLAMA = {
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
_DEEPSEEK_V4 = {  # It has its real attention, and few experts.
    "num_hidden_layers": 2,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "n_routed_experts": 8,
    "vocab_size": 32_000,
}
_TASKS = {"bert": "MaskedLM", "vit": "ImageClassification", "whisper": "SpeechSeq2Seq"}
# A model type and what differs from its default, the batch, and the tokens or the image's side.
_STEPS: dict[str, tuple[str, dict[str, Any], int, int]] = {
    "llama": ("llama", _LLAMA, 2, 4096),
    "llama-padded": ("llama", _LLAMA, 8, 1024),
    "llama-packed": ("llama", _LLAMA, 1, 8192),
    "gemma2": ("gemma2", {"num_hidden_layers": 2, "vocab_size": 32_000}, 1, 4096),
    "bert": ("bert", {}, 32, 512),
    "gpt2": ("gpt2", {}, 8, 1024),
    "vit": ("vit", {}, 64, 224),
    "whisper": ("whisper", {}, 8, 128),
    "deepseek-v4": ("deepseek_v4", _DEEPSEEK_V4, 1, 4096),
}
CASES: dict[str, Case] = {
    "wan-block": functools.partial(_wan_block, "exact"),
    "wan-block-int8": functools.partial(_wan_block, "int8"),
    "llama-prefill": _llama_prefill,
    "llama-generate": functools.partial(_llama_generation, True),
    "llama-new-lengths": functools.partial(_llama_generation, False),
    "train-gpt2": training.through_sdpa,
    "train-4k-causal": training.through_sdpa,
    **{f"step-{name}": functools.partial(_training_step, *step) for name, step in _STEPS.items()},
    "step-compiled": functools.partial(gpt.compiled_step, "default"),
    "step-compiled-graphs": functools.partial(gpt.compiled_step, "reduce-overhead"),
    "step-timm-vit": functools.partial(_timm_step, "vit_base_patch16_224"),
    "step-timm-swin": functools.partial(_timm_step, "swin_tiny_patch4_window7_224"),
}
