"""Caches of shuffled pages, in which all that no sequence owns is NaN or no page number."""

import math

import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import assert_matches, offsets
from tests.support import same_bits

FP8 = torch.float8_e4m3fn


class Batch:
    """Random sequences, and a cache that holds them. A `page` of None has no table."""

    def __init__(
        self, device, lengths, page=16, kv_heads=2, dims=(128, 128), stored=torch.bfloat16
    ):
        self.lengths, self.device = lengths, device
        self.page = page or max(lengths) + 3
        counts = [math.ceil(n / page) if page else 1 for n in lengths]
        numbers = torch.randperm(sum(counts) + 2) if page else torch.arange(len(lengths))
        rows = numbers[: sum(counts)].split(counts)
        table = torch.full((len(lengths), max(counts) + 1), 2**31 - 1)
        for row, own in zip(table, rows, strict=True):
            row[: len(own)] = own
        self.table = table.int().to(device)
        self.key_lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.page_table = self.table if page else None
        self.keys, self.values = (
            [torch.randn(n, kv_heads, dim, device=device).to(stored) for n in lengths]
            for dim in dims
        )
        self.k_cache, self.v_cache = (
            torch.full((len(numbers), self.page, kv_heads, dim), math.nan, device=device).to(stored)
            for dim in dims
        )
        self.store()

    def store(self):
        for cache, rows in ((self.k_cache, self.keys), (self.v_cache, self.values)):
            for sequence, own in enumerate(rows):
                cache[self.places(sequence, 0, len(own))] = own

    def share(self, sequences, keys):
        """Gives the sequences the pages of their first, as far as so many keys fill them."""
        first, pages = sequences[0], keys // self.page
        for other in sequences[1:]:
            self.table[other, :pages] = self.table[first, :pages]
            for rows in (self.keys, self.values):
                rows[other][: pages * self.page] = rows[first][: pages * self.page]

    def shuffle(self):
        """Moves every page to another place."""
        order = torch.randperm(len(self.k_cache), device=self.device)
        self.k_cache, self.v_cache = self.k_cache[order], self.v_cache[order]
        used = self.table < len(order)
        self.table[used] = order.argsort().int()[self.table[used].long()]

    def places(self, sequence, begin, end):
        keys = torch.arange(begin, end, device=self.device)
        return self.table[sequence, keys // self.page].long(), keys % self.page

    @property
    def arguments(self):
        return self.k_cache, self.v_cache, self.page_table, self.key_lengths

    def queries(self, counts, heads, dtype=torch.bfloat16):
        return torch.randn(sum(counts), heads, self.k_cache.shape[-1], device=self.device).to(dtype)

    def assert_matches(self, out, lse, q, counts, k_scale=1.0, v_scale=1.0, **options):
        starts = offsets(counts, "cpu").tolist()
        scales = [torch.as_tensor(x, device=self.device).view(-1, 1) for x in (k_scale, v_scale)]
        mask, slopes = options.pop("mask", None), options.pop("alibi_slopes", None)
        options = {k: v for k, v in options.items() if k not in ("batch_invariant", "max_seqlen_q")}
        for i, (k, v) in enumerate(zip(self.keys, self.values, strict=True)):
            rows, own = slice(starts[i], starts[i + 1]), {"causal": True} | options
            if mask is not None:
                old = mask.new_ones(counts[i], len(k))
                new = mask.expand(len(counts), -1, -1)[i, : counts[i], : counts[i]]
                own["mask"] = torch.cat([old, new], 1)[:, counts[i] :]
            if slopes is not None:
                own["alibi"] = slopes.expand(len(counts), -1)[i]
            parts = out[rows], lse[rows], q[rows], k.double() * scales[0], v.double() * scales[1]
            assert_matches(*(x.transpose(0, 1)[None] for x in parts), **own)

    def check(self, counts=1, heads=8, dtype=torch.bfloat16, **options):
        """Compares with float64, and with a second run. An int gives each sequence that many."""
        given = {} if isinstance(counts, int) else {"cu_seqlens_q": offsets(counts, self.device)}
        counts = counts if given else [counts] * len(self.lengths)
        q = self.queries(counts, heads, dtype)
        out, lse = vk.paged_attention(q, *self.arguments, return_lse=True, **given, **options)
        self.assert_matches(out, lse, q, counts, **options)
        assert same_bits(vk.paged_attention(q, *self.arguments, **given, **options), out)
