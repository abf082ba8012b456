"""The kernel of `loaders`, for Triton, which reads it from a file's top level."""

import triton
import triton.language as tl


@triton.jit
def scale(
    out: tl.tensor, x: tl.tensor, factor: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)
