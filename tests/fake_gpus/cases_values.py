"""Each family of kernels is launched with the values of the call, eager and compiled."""

import ctypes
import struct

import pytest
import torch

import vortex_kernels as vk
from tests.fake_gpus.support import blank_qkv, launches
from vortex_kernels.integrations.flash_attn import flash_attn_with_kvcache
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.kernels import BACKWARD_KERNELS, KERNELS


def view(rank):
    return ctypes.c_int64 * (1 + 2 * rank)  # The address, the sizes and the strides.


class Problem(ctypes.Structure):
    """BaseProblem, of kernels_cu/attention/common/problem.cuh."""

    _fields_ = (
        *(("out", view(4)), ("lse", view(3)), ("sinks", view(1)), ("mask", view(4))),
        *(("mask_summary", view(4)), ("tile_order", view(3))),
        *((name, ctypes.c_int64) for name in ("query_starts", "key_starts")),
        *((name, ctypes.c_int) for name in "batch heads group queries keys left right".split()),
        *(("top_left", ctypes.c_bool), ("scale", ctypes.c_float), ("softcap", ctypes.c_float)),
        *(("schedule", ctypes.c_int * 4), ("tile_counter", ctypes.c_int64), ("partial", view(4))),
        *(("seed", ctypes.c_int64), ("threshold", ctypes.c_uint32), ("kept", ctypes.c_float)),
    )


def problems(*lengths):
    """The problem of each launch since the last call that has these lengths, in either order."""
    for launch in launches():
        places = (launch.argument.find(struct.pack("2i", *x)) for x in (lengths, lengths[::-1]))
        # Past the argument, the stack may hold part of an older one.
        if found := [at for at in places if at >= Problem.queries.offset]:
            yield Problem.from_buffer_copy(launch.argument, min(found) - Problem.queries.offset)


@pytest.fixture
def built(monkeypatch, fresh_plans):
    """The constants of each attention kernel that a new plan has taken, by its source."""
    taken, bind = {}, shipped.bind

    def record(steps, *rest):
        taken.update({s.source: s.constants for s in steps if "HEAD_DIM" in s.constants})
        return bind(steps, *rest)

    monkeypatch.setattr(shipped, "bind", record)
    torch.compiler.reset()
    return taken


def eager_and_compiled(function):
    return function, torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False)


OPTIONS = {"scale": 0.375, "window": (70, 9), "softcap": 24.0}
FLAGS = "LEFT_BOUND", "RIGHT_BOUND", "SOFTCAP"
TRAINING = {"dropout_p": 0.25}
DENSE = {
    ("hopper/exact", "backward/hopper"): ({}, TRAINING),
    ("portable/exact", "backward/portable"): ({}, TRAINING | {"kernel": "portable"}),
    ("short/forward", "short/backward"): ({}, TRAINING | {"static": True}),
    ("int8/hopper",): ({}, {"precision": "int8"}),
    ("int8/portable",): ({}, {"precision": "int8", "kernel": "portable"}),
    ("wide/hopper",): ({"dtype": torch.float32}, {}),
    ("wide/hopper", "wide/hopper"): ({"dim": 320}, TRAINING),
    ("wide/portable", "wide/portable"): ({"dim": 320}, TRAINING | {"kernel": "portable"}),
}
PAGED = {"hopper/exact": 64, "hopper/latent": 576}


def paths(names):
    return {f"attention/{name}.cu" for name in names}


def test_every_kernel_has_a_case():
    covered = paths([*(name for names in DENSE for name in names), *PAGED])
    assert covered == {kernel.source for kernel in (*KERNELS, *BACKWARD_KERNELS)}


@pytest.mark.parametrize("names", DENSE, ids=" ".join)
def test_a_batch(built, names):
    kind, own = DENSE[names]
    trains, sinks = len(names) == 2, torch.empty(4, device="cuda")
    qkv = blank_qkv(3, 4, 2, 130, 170, requires_grad=trains, **kind)
    gain = 64**2 if "dtype" in kind else 1  # The parts of a float are scaled up.

    def call(*qkv):
        return vk.attention(*qkv, sinks=sinks, return_lse=True, **OPTIONS, **own)

    for attend in eager_and_compiled(call):
        launches()
        out, lse = attend(*qkv)
        found = list(problems(130, 170))
        assert {(x.out[0], x.lse[0], x.sinks[0], x.batch, x.heads, x.group) for x in found} == {
            (out.data_ptr(), lse.data_ptr(), sinks.data_ptr(), 3, 4, 2)
        }
        if trains:
            out.backward(torch.empty_like(out))
            backward = list(problems(130, 170))
            assert backward
            found += backward
        for x in found:
            bounds = (70, 9) if x.queries == 130 else (9, 70)  # A backward pass may be transposed.
            assert (x.left, x.right, x.top_left) == (*bounds, False)
            assert (x.scale * gain, x.softcap) == (0.375, 24)
            assert (x.threshold, x.kept) == ((2**30, pytest.approx(4 / 3)) if trains else (0, 1))
            assert x.seed == found[0].seed and bool(x.seed) == trains
    assert set(built) == paths(names)
    assert all(x[flag] and x["DROPOUT"] == trains for x in built.values() for flag in FLAGS)
    assert all(x["SINKS"] != x["BACKWARD"] for x in built.values())


def test_packed_sequences_with_a_mask(built):
    q, k, v = (x[0].transpose(0, 1) for x in blank_qkv(1, 4, 2, 130, 170))
    starts = torch.empty(2, 6, dtype=torch.int32, device="cuda").unbind()
    mask = torch.empty(5, 1, 40, 50, dtype=torch.bool, device="cuda")
    for attend in eager_and_compiled(vk.attention_varlen):
        launches()
        attend(q, k, v, *starts, 40, 50, causal="top_left", mask=mask)
        found = list(problems(130, 170))
        assert len(found) == 2  # The check of the offsets, and attention.
        for x in found:
            assert (x.query_starts, x.key_starts) == tuple(each.data_ptr() for each in starts)
            assert x.mask[:] == [mask.data_ptr(), 5, 4, 40, 50, 2000, 0, 50, 1]
            assert (x.batch, x.right, x.top_left, x.scale) == (5, 0, True, 0.125)
    (constants,) = built.values()
    assert constants["MASK"] and constants["RIGHT_BOUND"] and not constants["LEFT_BOUND"]


@pytest.mark.parametrize("name", PAGED)
def test_a_cache(built, name):
    q, dim = blank_qkv(6, 8, 8, 1, dim=PAGED[name])[0][:, :, 0], PAGED[name]
    cache = q.new_empty(9, 16, dim) if dim == 576 else q.new_empty(9, 16, 2, dim)
    table, lengths = (q.new_empty(shape, dtype=torch.int32) for shape in ((3, 7), 3))

    def call(q):
        if dim == 576:
            return vk.mla_decode(q, cache, table, lengths, causal=False, **OPTIONS)
        scales = {"k_scale": 2.0, "v_scale": 3.0}
        return vk.paged_attention(
            q, cache, cache, table, lengths, causal=False, **scales, **OPTIONS
        )

    for attend in eager_and_compiled(call):
        launches()
        out = attend(q)
        found = list(problems(6, 7 * 16))
        assert len(found) == 3  # The plan, attention and the merge.
        for x in found:
            assert (x.out[0], x.batch, x.heads) == (out.data_ptr(), 3, 8)
            assert (x.left, x.right, x.scale, x.softcap) == (70, 9, 0.375, 24)
        attend(q)
        own = struct.pack("6qq", table.data_ptr(), 3, 7, 7, 1, lengths.data_ptr(), 0)
        numbers = struct.pack("2f", *((1, 1) if dim == 576 else (2, 3)))
        assert all(own + bytes(40) + numbers in launch.argument for launch in launches())
    assert set(built) == paths([name])
    assert all(x[flag] for x in built.values() for flag in FLAGS)


def test_caches_of_any_length_share_a_kernel_where_rows_are_chosen(built):
    q, seen = torch.empty(3, 1, 8, 64, dtype=torch.bfloat16, device="cuda"), []
    rows, lengths = torch.empty(2, 3, dtype=torch.int32, device="cuda").unbind()
    for slots in (100, 1024, 3001):
        cache = q.new_empty(5, slots, 2, 64)
        for attend in eager_and_compiled(flash_attn_with_kvcache):
            launches()
            attend(q, cache, cache, cache_seqlens=lengths, cache_batch_idx=rows)
            assert len(list(problems(3, slots))) == 3
            seen += built.values()
    assert all(x == seen[0] for x in seen) and seen[0]["PAGE_SIZE"] == 2**29


def test_lengths_choose_neither_tiles_nor_splits_where_results_must_not_depend_on_the_batch(built):
    def tiles(queries, keys, batch_invariant):
        q, k, v = (x[0].transpose(0, 1) for x in blank_qkv(1, 8, 2, queries, keys))
        starts = torch.empty(2, dtype=torch.int32, device="cuda")
        tensors = backend.Tensors(q, k, v, query_starts=starts, key_starts=starts)
        request = backend.Request(batch_invariant=batch_invariant)
        call = backend.Call(tensors, request, backend.Packed(queries, keys))
        (config,) = backend.plan_for(call).choice.configs
        return config.tiling, config.splits

    lengths = (1, 8000), (300, 300), (9000, 9000)
    assert len({tiles(*each, False) for each in lengths}) > 1
    ((_, splits),) = {tiles(*each, True) for each in lengths}
    assert splits == 1


def test_chosen_rows(built):
    q, cache, extra = (blank_qkv(n, 1, 1, 8, dim=576)[0][:, 0] for n in (3, 5, 7))
    indices, more = (q.new_empty(3, k, dtype=torch.int32) for k in (900, 100))
    inputs = [x.requires_grad_() for x in (q, cache, extra)]

    def call(q, cache, extra):
        return vk.sparse_mla(q, cache, indices, scale=0.375, extra=(extra, more))

    def view_of(x):
        return struct.pack("5q", x.data_ptr(), *x.shape, *x.stride())

    for attend in eager_and_compiled(call):
        launches()
        out = attend(*inputs)
        *_, x = problems(1, 1000)
        assert (x.out[0], x.batch, x.heads, x.scale) == (out.data_ptr(), 3, 8, 0.375)
        torch.autograd.grad(out, inputs, torch.empty_like(out))
        listing, backward = launches()
        assert view_of(indices) + view_of(more) in listing.argument
        # The second cache's sums follow the 40 rows of the first.
        assert struct.pack("2i", 0, 40) + bytes(40) + struct.pack("f", 0.375) in backward.argument
    assert set(built) == paths(["hopper/latent", "sparse/backward"])


def test_the_indexer_takes_as_many_queries_at_once_as_its_scratch_holds():
    q, k = (torch.empty(*x, 128, dtype=torch.bfloat16, device="cuda") for x in ((70, 8), (2**20,)))
    launches()
    torch.cuda.reset_peak_memory_stats()
    chosen = vk.select_keys(q, k, q[..., 0], 2048)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 128e6
    found = launches()
    assert all(struct.pack("3q", chosen.data_ptr(), 70, 2048) in x.argument for x in found)
    for launch, first in zip(found, (0, 0, 3, 3, 6, 6), strict=True):
        assert struct.pack("4i", 2**20, 70, first, 3) in launch.argument
