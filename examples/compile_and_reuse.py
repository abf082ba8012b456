"""The first use of a set of constants compiles; later uses, and later processes, do not.

Run this twice. With no GPU it fills the cache for an H100 without running anything.
"""

import math
import time
from pathlib import Path

import torch

import vortex_kernels as vk

template = vk.Template.from_file(Path(__file__).with_name("scale.cu"))
constants = {"T": torch.bfloat16, "TILE_ROWS": 256}
prepare = template.specialize if torch.cuda.is_available() else template.build

for attempt in ("first", "second"):
    started = time.perf_counter()
    prepare(**constants)
    print(f"{attempt} use: {(time.perf_counter() - started) * 1e3:.2f} ms")

if torch.cuda.is_available():
    x = torch.randn(1000, device="cuda", dtype=torch.bfloat16)
    out = torch.empty_like(x)
    module = template.specialize(**constants)
    module.scale(out, x, 2.0, x.numel(), grid=math.ceil(x.numel() / 256), block=256)
    assert torch.equal(out, 2 * x)
    print("the kernel doubled x")
else:
    print("no GPU: the kernel was compiled, but did not run")
