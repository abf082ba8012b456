"""All of attention that integrations may use, beside its public functions.

An integration gives the fields of a `Call` to `run`. To count or to route it, it takes the steps
of `run` itself: `record` where something traces, and otherwise `plan_for`.
"""

# ruff: noqa: F401
from vortex_kernels.ops.attention.api.dense import Pair
from vortex_kernels.ops.attention.api.dispatch import prepare, run, write
from vortex_kernels.ops.attention.api.sparse import chosen_rows
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys.dense import BATCHED, TOKENS_FIRST
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.keys.packed import Packed
from vortex_kernels.ops.attention.call.keys.paged import Paged
from vortex_kernels.ops.attention.call.layout import WIDEST_ON_CHIP, compact_mask, empty_output
from vortex_kernels.ops.attention.call.limits import MAX_DIM
from vortex_kernels.ops.attention.call.options import (
    Causal,
    Precision,
    Request,
    Window,
    check_precision,
    check_switches,
)
from vortex_kernels.ops.attention.call.problem import FEW_QUERIES
from vortex_kernels.ops.attention.call.tensors import SINGLE, Result, Sizes, Tensors
from vortex_kernels.ops.attention.operators.adapter import listeners, record
from vortex_kernels.ops.attention.operators.checkpointing import save_as_torchs
from vortex_kernels.ops.attention.planning.forward import plan_for
from vortex_kernels.ops.attention.planning.gradients import gradients
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import baking, verdicts
from vortex_kernels.ops.attention.reference.dropout import new_seed
from vortex_kernels.ops.attention.reference.forward import apply_masks, wide_dtype
