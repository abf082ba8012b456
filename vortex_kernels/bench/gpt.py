"""A GPT-2 in plain PyTorch, as nanoGPT trains it: under autocast and torch.compile."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from vortex_kernels import timing
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import check_close, on_our_kernels, timed
from vortex_kernels.integrations.sdpa import override_sdpa

_LAYERS, _HEADS, _WIDTH, _WORDS = 12, 12, 768, 50_304
_BATCH, _LENGTH = 12, 1024


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        norm = functools.partial(nn.LayerNorm, _WIDTH, bias=False)
        linear = functools.partial(nn.Linear, bias=False)
        self.qkv, self.out = (
            nn.Sequential(norm(), linear(_WIDTH, 3 * _WIDTH)),
            linear(_WIDTH, _WIDTH),
        )
        wide = 4 * _WIDTH
        self.mlp = nn.Sequential(norm(), linear(_WIDTH, wide), nn.GELU(), linear(wide, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (y.unflatten(2, (_HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(_WORDS, _WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(_LENGTH, _WIDTH))
        self.blocks = nn.Sequential(*(_Block() for _ in range(_LAYERS)), nn.LayerNorm(_WIDTH))

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(F.embedding(tokens, self.words) + self.places)
        return F.cross_entropy(F.linear(hidden, self.words).flatten(0, 1), targets.flatten())


def compiled_step(mode: str, name: str, ceilings: Ceilings) -> Result:
    """Times the forward and the backward pass, with no optimiser. `mode` is torch.compile's."""
    with torch.device("cuda"):
        model, text = _Gpt(), torch.randint(_WORDS, (2, _BATCH, _LENGTH))

    def step_of(model: _Gpt) -> Callable[[], torch.Tensor]:
        compiled = torch.compile(model, fullgraph=True, dynamic=False, mode=mode)

        def step() -> torch.Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(*text)
            loss.backward()
            assert model.places.grad is not None
            return model.places.grad.clone()

        return step

    theirs, inside = step_of(copy.deepcopy(model)), step_of(model)
    # Only the first steps are counted: a CUDA graph replays the later ones.
    check_close(name, on_our_kernels(name, inside, "exact"), theirs(), "model")
    ours = override_sdpa()(inside)
    for step in [ours, theirs] * 3:  # CUDA graphs are recorded in these.
        step()
    return timed(name, "the model with SDPA", timing.compare(ours, theirs, 5))
