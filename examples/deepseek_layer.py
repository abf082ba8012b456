"""DeepSeek-V3's attention layer: with K built for SDPA, and then in prefill and decoding with none.

A last step is sparse, as in V3.2. The weights are random, and the rotary embedding has no YaRN
scaling. On a machine with no GPU, this runs the CPU reference on a few tokens.
"""

import torch
from torch import nn

import vortex_kernels as vk

HIDDEN, HEADS, Q_RANK, KV_RANK = 7168, 128, 1536, 512
NOPE, ROPE, VALUE = 128, 64, 128
PAGE = 64
INDEX_HEADS, INDEX_DIM, TOP_K = 64, 128, 2048


def rotate(x, positions):
    """The rotary embedding of `[tokens, heads, ROPE]`."""
    speeds = 10_000 ** -(torch.arange(0, ROPE, 2, device=x.device) / ROPE)
    angles = positions[:, None, None] * speeds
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

    def project(self, x, positions):
        """The queries, and the two parts of each token's row in the cache."""
        q = self.q_up(self.q_norm(self.q_down(x))).unflatten(1, (HEADS, -1))
        q[..., NOPE:] = rotate(q[..., NOPE:], positions)
        latent, k_rope = self.kv_down(x)[:, None].split([KV_RANK, ROPE], -1)
        return q, self.kv_norm(latent), rotate(k_rope, positions)

    def forward(self, x):
        """`x` is one sequence, `[tokens, HIDDEN]`."""
        q, latent, k_rope = self.project(x, torch.arange(len(x), device=x.device))
        k_nope, v = self.kv_up(latent[:, 0]).unflatten(1, (HEADS, -1)).split([NOPE, VALUE], -1)
        return self.out(self.attend(q, k_nope, k_rope, v).flatten(1))

    def attend(self, q, k_nope, k_rope, v):
        k = torch.cat([k_nope, k_rope.expand(-1, HEADS, -1)], -1)
        batched = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = nn.functional.scaled_dot_product_attention(*batched, is_causal=True)
        return out[0].transpose(0, 1)


class ModelNew(Model):
    def attend(self, q, k_nope, k_rope, v):
        return vk.mla_attention(q, k_nope, k_rope, v, causal=True)

    def store(self, x, positions, cache, table, lengths):
        """Writes the new tokens to the cache, and returns their queries."""
        q, *row = self.project(x, positions)
        vk.append_to_cache(*cache[:, :, None].split([KV_RANK, ROPE], -1), table, lengths, *row)
        return q

    def decode(self, x, cache, table, lengths, chosen=None):
        """`x` has one token of each sequence. `kv_up` is absorbed into q and into the output.

        A sparse step reads only the `chosen` positions of each sequence.
        """
        q_nope, q_rope = self.store(x, lengths - 1, cache, table, lengths).split([NOPE, ROPE], -1)
        k_up, v_up = self.kv_up.weight.unflatten(0, (HEADS, -1)).split([NOPE, VALUE], 1)
        q = vk.concat_mla_absorb_q(torch.einsum("thn,hnr->thr", q_nope, k_up), q_rope)
        scale = (NOPE + ROPE) ** -0.5
        if chosen is None:
            latents = vk.mla_decode(q, cache, table, lengths, scale=scale)
        else:
            rows = table.gather(1, chosen.clamp(min=0).long() // PAGE) * PAGE + chosen % PAGE
            latents = vk.sparse_mla(q, cache, rows.where(chosen >= 0, -1), scale=scale)
        return self.out(torch.einsum("thr,hvr->thv", latents, v_up).flatten(1))


device, tokens = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 16)
model = Model(device=device, dtype=torch.bfloat16)
model_new = ModelNew(device="meta")
model_new.load_state_dict(model.state_dict(), assign=True)
x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)

cache = x.new_empty(tokens // PAGE + 1, PAGE, KV_RANK + ROPE)
table = torch.randperm(len(cache), device=device).int()[None]
lengths = table.new_tensor([tokens])

with torch.no_grad():
    expected, prefilled = model(x).float(), model_new(x)
    model_new.store(x[:-1], torch.arange(tokens - 1, device=device), cache, table, lengths - 1)
    decoded = model_new.decode(x[-1:], cache, table, lengths)

    # Random numbers stand for the indexer's projections. Up to TOP_K tokens it chooses them all,
    # so the sparse step can be checked against the dense one.
    shapes = (1, INDEX_HEADS, INDEX_DIM), (len(cache), PAGE, INDEX_DIM), (1, INDEX_HEADS)
    index_q, index_k, weights = (x.new_empty(shape).normal_() for shape in shapes)
    chosen = vk.select_keys(index_q, index_k, weights, TOP_K, ends=lengths, page_table=table)
    sparse = model_new.decode(x[-1:], cache, table, lengths, chosen)

for name, out in (("prefill", prefilled), ("decoding", decoded), ("a sparse step", sparse)):
    difference = (out - expected[-len(out) :]).norm() / expected[-len(out) :].norm()
    assert difference < 0.01, difference
    print(f"ModelNew matches Model in {name} on {device}, to {difference:.2%}")
