"""Problems with no tensors, for tests of what is chosen and compiled."""

import subprocess
import tempfile
from pathlib import Path

import torch

from vortex_kernels.bench.shapes import ATTENTION, DECODE, WIDE, AttentionShape
from vortex_kernels.jit import report
from vortex_kernels.jit.build import toolchain
from vortex_kernels.jit.build.folder import CUDA_UNIT, Folder
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Backward, Wanted
from vortex_kernels.ops.attention.call.keys.chosen import Cache, Chosen
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.keys.pages import Pages
from vortex_kernels.ops.attention.call.options import Options, Request
from vortex_kernels.ops.attention.call.problem import Mask, Problem
from vortex_kernels.ops.attention.call.tensors import EXTRAS, Sizes, Tensors
from vortex_kernels.ops.attention.kernels.indexer import Indexer
from vortex_kernels.ops.attention.kernels.sparse_gradients import SparseBackward
from vortex_kernels.ops.attention.planning import gradients
from vortex_kernels.ops.attention.planning.selection import choice
from vortex_kernels.ops.attention.variants.functions import program_of
from vortex_kernels.ops.attention.variants.program import Blocks, Variant
from vortex_kernels.ops.shipped import shipped_template

SHAPES = ATTENTION | DECODE | WIDE
VIT = AttentionShape("vit", 256, 12, 12, 197, 64)
# For one thread block, from the CUDA programming guide.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100": 227, "sm_120": 99}
PADDING = Mask(torch.bool, 4, (False, True, True, False))
BIAS = Mask(torch.bfloat16, 4, (True, False, False, False), in_pairs=True, in_boxes=True)
SINKS, SLOPES = EXTRAS
FEATURES = {
    "static fp16": {"static": True, "dtype": torch.float16},
    "window": {"left": 1023, "right": 0},
    "padding": {"mask": PADDING},
    "bias": {"mask": BIAS},
    "softcap and sinks": {"softcap": 30.0, "extras": ((SINKS, torch.bfloat16, 1),)},
    "alibi": {"extras": ((SLOPES, torch.float32, 1),), "return_lse": True},
    "mla": {"right": 0, "rope_dim": 64, "order": (0, 1, 2)},
    "packed": {"right": 0, "packed_tokens": 16_384, "order": (0, 1, 2)},
}
LATENT = {"kv_heads": 1, "dim": 576, "value_dim": 512, "pages": Pages(size=64, latent=True)}


def sizes_of(name):
    s = VIT if name == "vit" else SHAPES[name]
    lengths, dims = (s.query_len or s.length, s.length), (s.head_dim, s.value_dim or s.head_dim)
    return Sizes(s.batch, s.heads, s.kv_heads, *lengths, *dims)


def choose(sizes, dtype=torch.bfloat16, arch="sm_90a", **fields):
    """`fields` are those of a Problem and of its Options."""
    own = {name: fields.pop(name) for name in set(fields) & set(Problem._fields)}
    return choice.choose(Problem(gpus.Gpu(arch, 132), dtype, sizes, Options(0.1, **fields), **own))


def choose_paged(heads=32, kv_heads=8, queries=1, dim=128, value_dim=None, pages=None, **fields):
    sizes = Sizes(1, heads, kv_heads, queries, 100_000, dim, value_dim or dim)
    pages = pages or Pages(size=16)
    return choose(sizes, right=0, packed_tokens=queries, order=(0, 1, 2), source=pages, **fields)


def choose_sparse(heads=64, tokens=1024, dim=576, source=None, **fields):
    sizes = Sizes(tokens, heads, 1, 1, 2048, dim, 512)
    return choose(sizes, order=(0, 1, 2), source=source or Chosen(), **fields)


def sparse_steps(arch):
    """Returns a step of each of sparse MLA's kernels, as DeepSeek V3.2 takes them."""
    fp8 = Chosen(cache=Cache(3, 656))
    dtypes = torch.float8_e4m3fn, torch.uint8, torch.float32
    return {
        "prefill": main_step(choose_sparse(arch=arch)),
        "decoding": main_step(choose_sparse(tokens=4, source=fp8, arch=arch)),
        "backward": SparseBackward(choose_sparse(arch=arch).problem).step_and_results()[0],
        "indexer": Indexer(gpus.Gpu(arch, 132), dtypes, 64, 8, 2048, 3).step_and_result()[0],
    }


def backward_steps(name, wanted=(), **fields):
    """`wanted` names fields of Wanted, and `fields` are those of `choose`."""
    problem = choose(sizes_of(name), **fields).problem
    return gradients.steps_of(Backward(problem, Wanted(**dict.fromkeys(wanted, True))))


def short_steps(length, dim, **fields):
    """Of both passes, with the length baked in."""
    chosen = choose(Sizes(256, 12, 12, length, length, dim, dim), static=True, **fields)
    wanted = Wanted(mask_gradient="mask" in fields)
    return chosen.steps() + gradients.steps_of(Backward(chosen.problem, wanted))[0]


def variant_of(score_mod=None, mask_mod=None, block_size=(128, 128), learned=()):
    text, _ = program_of(score_mod, mask_mod, torch.empty(0))
    return Variant(text, mask_mod and Blocks(*block_size, (True, True), True), learned)


def problem_of(q, k, v, mask=None, gpu=None, exact=True, **keywords):
    """`keywords` are those of `attention`."""
    call = Call(Tensors(q, k, v, mask), Request(**keywords), BATCHED)
    return call.describe(*call.check(), gpu or gpus.describe(q.device), exact)


def main_step(chosen):
    return next(step for step in chosen.steps() if step.entry_point == "attend")


def assert_compiles_cleanly(source, constants, most_spilled=0, arch="sm_90a", header=""):
    """With the loader's text and flags, but for the GPU alone, which takes half the time."""
    job, toolkit = shipped_template(source, header)._job(arch, constants), toolchain.find_toolkit()
    with tempfile.TemporaryDirectory() as path:
        folder = Folder(Path(path), toolkit, Path(path), Path(path))
        folder.add(job.snapshot, job.headers(), "from_template", False)
        folder.write(CUDA_UNIT, job.unit())
        flags = [*job.flags, *folder.includes, "--expt-relaxed-constexpr", "-cubin"]
        flags += ["-Xcompiler=-iquote,from_template"]
        done = subprocess.run(
            [toolkit.nvcc, *flags, CUDA_UNIT], cwd=path, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert max(kernel.spilled_bytes for kernel in report.parse(done.stderr)) <= most_spilled
    # ptxas says so when it has to serialise wgmma or ignore setmaxnreg.
    assert "Performance Loss" not in done.stderr
    assert "warning" not in done.stderr


def assert_kernel_compiles_cleanly(chosen, most_spilled=0, arch=None):
    step = main_step(chosen)
    assert_compiles_cleanly(
        step.source, step.constants, most_spilled, arch or chosen.problem.gpu.arch, step.header
    )
