"""Whole layers and models with random weights, on our kernels and on SDPA.

Most need transformers or diffusers. Each checks its result, and that no call went to torch.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from vortex_kernels import timing
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, timed
from vortex_kernels.bench.shapes import ATTENTION
from vortex_kernels.errors import UnsupportedInput, WrongResult
from vortex_kernels.integrations import transformers as integration
from vortex_kernels.integrations.sdpa import override_sdpa, sdpa
from vortex_kernels.ops.attention.options import Precision

_PROMPT, _NEW_TOKENS = 1024, 16


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = module.partition(".")[0]
        raise UnsupportedInput(f"it needs pip install 'vortex-kernels[{extra}]'") from error


def _on_our_kernels(
    name: str, work: Callable[[], torch.Tensor], precision: Precision
) -> torch.Tensor:
    with override_sdpa(precision) as report:
        out = work()
    if list(report.kernels) != [precision]:
        raise WrongResult(f"{name}: not every call took our {precision} kernel:\n{report}")
    return out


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
    ours = functools.partial(_on_our_kernels, name, theirs, precision)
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
    ours = _on_our_kernels(name, _with(model, "vortex", logits), "exact")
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


def _training(name: str, ceilings: Ceilings) -> Result:
    """Attention alone, forward and backward."""
    shape = ATTENTION[name.removeprefix("train-")]
    qkv = [x.requires_grad_() for x in shape.tensors()]
    seed = torch.randn_like(qkv[0])

    def step(attend: Callable[..., torch.Tensor]) -> torch.Tensor:
        return torch.autograd.grad(attend(*qkv, is_causal=shape.causal), qkv, seed)[0]

    ours, theirs = (
        functools.partial(step, each) for each in (sdpa, F.scaled_dot_product_attention)
    )
    check_close(name, _on_our_kernels(name, ours, "exact"), theirs())
    return timed(name, "SDPA", timing.compare(ours, theirs))


CASES: dict[str, Case] = {
    "wan-block": functools.partial(_wan_block, "exact"),
    "wan-block-int8": functools.partial(_wan_block, "int8"),
    "llama-prefill": _llama_prefill,
    "llama-generate": functools.partial(_llama_generation, True),
    "llama-new-lengths": functools.partial(_llama_generation, False),
    "train-gpt2": _training,
    "train-4k-causal": _training,
}
