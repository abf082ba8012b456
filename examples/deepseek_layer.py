"""DeepSeek-V3's attention layer in prefill: with K built for SDPA, and with no K at all.

The weights are random, and the rotary embedding has no YaRN scaling. On a machine with no GPU, this
runs the CPU reference on a few tokens.
"""

import torch
from torch import nn

import vortex_kernels as vk

HIDDEN, HEADS, Q_RANK, KV_RANK = 7168, 128, 1536, 512
NOPE, ROPE, VALUE = 128, 64, 128


def rotate(x):
    """The rotary embedding of `[tokens, heads, ROPE]`."""
    speeds = 10_000 ** -(torch.arange(0, ROPE, 2, device=x.device) / ROPE)
    angles = torch.arange(len(x), device=x.device)[:, None, None] * speeds
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2).to(x.dtype)


class Model(nn.Module):
    def __init__(self, **where):
        super().__init__()

        def linear(inputs, outputs):
            return nn.Linear(inputs, outputs, bias=False, **where)

        self.q_down, self.q_up = linear(HIDDEN, Q_RANK), linear(Q_RANK, HEADS * (NOPE + ROPE))
        self.kv_down = linear(HIDDEN, KV_RANK + ROPE)
        self.kv_up = linear(KV_RANK, HEADS * (NOPE + VALUE))
        self.q_norm, self.kv_norm = (nn.RMSNorm(n, 1e-6, **where) for n in (Q_RANK, KV_RANK))
        self.out = linear(HEADS * VALUE, HIDDEN)

    def forward(self, x):
        """`x` is one sequence, `[tokens, HIDDEN]`."""
        q = self.q_up(self.q_norm(self.q_down(x))).unflatten(1, (HEADS, -1))
        q[..., NOPE:] = rotate(q[..., NOPE:])
        latent, k_rope = self.kv_down(x).split([KV_RANK, ROPE], -1)
        kv = self.kv_up(self.kv_norm(latent)).unflatten(1, (HEADS, -1))
        k_nope, v = kv.split([NOPE, VALUE], -1)
        return self.out(self.attend(q, k_nope, rotate(k_rope[:, None]), v).flatten(1))

    def attend(self, q, k_nope, k_rope, v):
        k = torch.cat([k_nope, k_rope.expand(-1, HEADS, -1)], -1)
        batched = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = nn.functional.scaled_dot_product_attention(*batched, is_causal=True)
        return out[0].transpose(0, 1)


class ModelNew(Model):
    def attend(self, q, k_nope, k_rope, v):
        return vk.mla_attention(q, k_nope, k_rope, v, causal=True)


device, tokens = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 16)
model = Model(device=device, dtype=torch.bfloat16)
model_new = ModelNew(device="meta")
model_new.load_state_dict(model.state_dict(), assign=True)
x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)

with torch.no_grad():
    expected, out = model(x).float(), model_new(x).float()

difference = (out - expected).norm() / expected.norm()
assert difference < 0.01, difference
print(f"ModelNew matches Model on {device}, to {difference:.2%}")
