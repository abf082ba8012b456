"""The two ways to share a call's work among ranks."""

from __future__ import annotations

from typing import NamedTuple

import torch

from vortex_kernels.integrations.distributed.transport import Transport
from vortex_kernels.ops.attention import merge_attention
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import Call, Result, Tensors


class Shards(NamedTuple):
    """How many tokens each rank holds."""

    queries: list[int]
    keys: list[int]


def all_to_all(call: Call, shards: Shards, transport: Transport) -> Result:
    """Each rank trades its tokens of all heads for all tokens of its heads, and back."""
    (inputs, request, _), rank, ranks = call, transport.rank, transport.ranks

    def by_heads(x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        rows = x.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return transport.exchange(rows, [lengths[rank]] * ranks, lengths).permute(1, 2, 0, 3)

    def by_tokens(x: torch.Tensor) -> torch.Tensor:
        own = shards.queries[rank]
        rows = transport.exchange(x.permute(2, 0, 1, 3), shards.queries, [own] * ranks)
        return rows.unflatten(0, (ranks, own)).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    q, k, v = map(by_heads, inputs[:3], (shards.queries, shards.keys, shards.keys))
    sinks = None if inputs.sinks is None else inputs.sinks.chunk(ranks)[rank]
    # Ranks are often seeded alike, and their heads would then all drop the same weights.
    seed = backend.new_seed(q.device) + rank if request.dropout_p else None
    result = backend.run(Tensors(q, k, v, sinks=sinks, seed=seed), request)
    if not request.return_lse:
        return by_tokens(result), None
    out, lse = result
    return by_tokens(out), by_tokens(lse[..., None])[..., 0].contiguous()


def ring(call: Call, shards: Shards, transport: Transport) -> Result:
    """K and V go round the ranks. Each shard is attended to while the next one travels."""
    q, k, v, _, sinks, *_ = call.tensors
    rank, ranks, causal = transport.rank, transport.ranks, call.request.causal
    # The last key, of the whole sequence, that this rank's last query sees.
    reach = sum(shards.queries[: rank + 1]) - 1
    reach += 0 if causal == "top_left" else sum(shards.keys) - sum(shards.queries)

    held, total = torch.cat([k, v], -1), None
    for step in range(ranks):
        owner, last = (rank - step) % ranks, step == ranks - 1
        shape = (*held.shape[:2], shards.keys[owner - 1], held.shape[3])
        arrival = None if last else transport.pass_on(held, shape)
        seen, window = shards.keys[owner], None
        if causal:
            seen = max(0, reach + 1 - sum(shards.keys[:owner]))
            beyond = max(0, seen - shards.keys[owner])
            window = None if beyond >= q.shape[2] else (None, beyond)
        if seen or total is None:
            keys, values = held[:, :, :seen].split([k.shape[3], v.shape[3]], -1)
            own = call.with_tensors(Tensors(q, keys, values, sinks=None if step else sinks))
            out, lse = backend.run(*own.with_options(causal=False, window=window, return_lse=True))
            # In 16 bits, the sum would be rounded once for each rank.
            out = out.to(backend.wide_dtype(q))
            total = (
                (out, lse) if total is None else merge_attention([total[0], out], [total[1], lse])
            )
        if arrival:
            held = arrival()
    assert total is not None
    return total[0].to(q.dtype), total[1]
