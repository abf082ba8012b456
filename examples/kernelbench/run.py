"""Checks and times the answers as KernelBench loads them. Without a GPU, some run small."""

import sys
from pathlib import Path

import torch

import vortex_kernels as vk

SMALL = {"sdpa": {"batch": 1}, "mingpt": {"batch": 1}, "vision": {"side": 16}}
OWN_CUDA = ("rms_norm", "linear_gelu")  # These need a GPU.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


def load(name, dtype, device):
    """The model, the answer and the inputs. The file is run from its text, as KernelBench does."""
    names = {}
    exec(Path(__file__).with_name(f"{name}.py").read_text(), names)
    models = []
    for kind in ("Model", "ModelNew"):
        torch.manual_seed(42)
        models.append(names[kind](*names["get_init_inputs"]()).to(device, dtype))
    with torch.device(device):
        inputs = names["get_inputs"](**SMALL[name] if device == "cpu" else {})
    return *models, [x.to(dtype) for x in inputs]


def main():
    device, failures = "cuda" if torch.cuda.is_available() else "cpu", 0
    for name in [*SMALL, *OWN_CUDA] if device == "cuda" else SMALL:
        for dtype, tolerance in TOLERANCES.items():
            found = vk.compare(*load(name, dtype, device), rtol=tolerance, atol=tolerance)
            times = f"{found.model_time.median:.2f} ms to {found.model_new_time.median:.2f} ms"
            verdict = f"passes, {times}, {found.speedup:.2f}x" if found.ok else "does not pass."
            print(f"{name}, {dtype} on {device}: {verdict}", *found.problems)
            failures += not found.ok
    return failures


if __name__ == "__main__":
    sys.exit(main())
