"""What every attention kernel is: its features, its tilings, and the steps of a call."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from typing import Any, ClassVar, Generic, TypeVar

import torch

from vortex_kernels.jit.binding.steps import Argument, Int, Step, ceil_div, maximum
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.gpus import Gpu
from vortex_kernels.ops.attention.call.limits import MAX_TOKENS
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.call.tensors import EXTRAS
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.steps import mask_summary, split_keys, variant
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.kernels.tiling import H100_COSTS, Config, Tiling, row_bytes
from vortex_kernels.ops.attention.reference import dropout

_Tiling = TypeVar("_Tiling", bound=Tiling)

HOPPER, ANY_GPU = "sm_90a", "sm_*"
# What the shared score step and epilogue give to every kernel, and what the scheduler adds.
SCORE_FEATURES = frozenset("left right top_left softcap return_lse static mask sinks".split())
SHARED_FEATURES = SCORE_FEATURES | {"packed", "variant"}
EXACT_FEATURES = SHARED_FEATURES | {"exact", "dropout_p", *(extra.feature for extra in EXTRAS)}
BARRIER_BYTES = 1024  # The shared memory that barriers and the queue of tiles take.
# Below this, folding the scale into the exponent would overflow the softmax's slack.
_SMALLEST_FOLDED_SCALE = 1e-30


class Declared:
    """What a kernel of either direction says of itself."""

    source: ClassVar[str]  # A path under kernels_cu.
    architectures: ClassVar[str]  # A pattern for the names of those that it runs on.
    features: ClassVar[frozenset[str]]  # A problem with any other is never given to it.
    persistent = True  # Each thread block works through many tiles.
    takes_all_keys = False  # A tile skips no block, and its keys are never split.

    def takes(self, problem: Problem) -> bool:
        return problem.features <= self.features and self.runs_on(problem.gpu)

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.is_supported and fnmatch(gpu.arch, self.architectures)

    def __repr__(self) -> str:
        return self.source


class Kernel(Declared, abc.ABC, Generic[_Tiling]):
    """A forward kernel, with the type of its tiling. Its entry point is `attend`."""

    costs = H100_COSTS
    parts_last_wave = False  # A nearly empty last wave may have a launch of its own.
    timed_against_int8 = False  # `precision="auto"` may take the 8-bit kernel in its place.

    @abc.abstractmethod
    def tilings(self, needs: Needs) -> Iterable[_Tiling]:
        """Returns the tilings that the cost model chooses from, tallest first."""

    def worth_timing(self, needs: Needs, queries: int) -> Iterable[_Tiling]:
        """Returns the tilings that tuning tries."""
        return self.tilings(needs)

    def own_constants(self, config: Config) -> dict[str, Constant]:
        """Returns constants that add to those of the problem and the tiling, or replace them."""
        return {}

    def prepare(
        self, problem: Problem, tiling: _Tiling, operands: Operands, attend: Step
    ) -> tuple[list[Step], dict[str, Argument]]:
        """Returns the steps that go before `attend`, and arguments that they add or replace."""
        return [], {}

    @abc.abstractmethod
    def shared_bytes(self, tiling: _Tiling, needs: Needs) -> int:
        """Returns the shared memory that a thread block takes."""

    def bytes_per_key(self, tiling: _Tiling, needs: Needs) -> int:
        """Returns the shared memory that one key and its value take."""
        return row_bytes(needs.head_dim) + row_bytes(needs.value_dim)

    def fits(self, tiling: _Tiling, needs: Needs) -> bool:
        return needs.gpu.blocks_that_fit(self.shared_bytes(tiling, needs)) >= tiling.resident_blocks

    def steps(self, problem: Problem, configs: Sequence[Config], operands: Operands) -> list[Step]:
        """Returns all the launches of a call, in order.

        Unless they are baked in or packed, the lengths are gone from `problem`, so that plans can
        share their steps. Whatever depends on them is decided in `configs`.
        """
        sorts = configs[0].sorts_tiles
        summaries = mask_summary.Summaries(problem, operands, not self.takes_all_keys, sorts)
        header, masks = variant.header_and_arguments(problem.variant, operands)
        masks |= summaries.arguments(configs[0].tiling)
        steps = summaries.steps
        prepared: dict[str, Argument] = {}
        for config in configs:
            rows = config.start, config.end
            out, lse = (
                operands.out.narrowed(2, *rows),
                operands.lse and operands.lse.narrowed(2, *rows),
            )
            merge, targets = split_keys.steps(out, lse, config.splits)
            arguments = shared_arguments(problem, config, operands) | masks | targets
            tiling: Any = config.tiling
            workers = tiling.workers(problem.gpu)
            arguments |= problem.source.arguments(
                problem, tiling.rows, tiling.packed_heads, workers, config.splits
            )
            if not config.claims_tiles:
                arguments["tile_counter"] = None
            constants = shared_constants(problem, config) | self.own_constants(config)
            attend = Step(self.source, "attend", constants, arguments, problem.title, header)
            if config.start == 0:
                before, prepared = self.prepare(problem, tiling, operands, attend)
                steps += before
            arguments = arguments | {"q": operands.q.narrowed(2, *rows)} | prepared
            steps += [attend._replace(arguments=arguments), *merge]
        return steps


def shared_constants(problem: Problem, config: Config) -> dict[str, Constant]:
    """Returns the constants of kernels_cu/attention/common/constants.cuh, and the tiling's."""
    sizes, options, mask, tiling = problem.sizes, problem.options, problem.mask, config.tiling
    baked = options.static and (config.start, config.end) == (0, None)
    softcap, blocks = options.softcap is not None, problem.blocks is not None
    biased = (mask and mask.is_bias) or problem.changes_scores or problem.has_biasing_extra
    scaled = problem.source.scales_keys() or options.scale < _SMALLEST_FOLDED_SCALE
    extras = {extra.name: dtype for extra, dtype, _ in problem.extras}
    per_head = mask is not None and not mask.broadcast[1] and tiling.packed_heads > 1
    return {
        "T": problem.dtype,
        "HEAD_DIM": sizes.head_dim,
        "VALUE_DIM": sizes.value_dim,
        "ROPE_DIM": problem.rope_dim,
        "QUERY_LEN": sizes.query_len if baked else 0,
        "KEY_LEN": sizes.key_len if baked else 0,
        "VARLEN": problem.packed_tokens is not None,
        "LEFT_BOUND": options.left is not None,
        "RIGHT_BOUND": options.right is not None,
        "SOFTCAP": softcap,
        "SCALE_FIRST": softcap or biased or scaled,
        "DROPOUT": options.dropout_p > 0,
        **{extra.feature.upper(): extra.name in extras for extra in EXTRAS},
        "SINK_T": extras.get("sinks", torch.float32),
        "MASK": mask is not None or blocks,
        "MASK_T": mask.dtype if mask else torch.bool,
        "MASK_PER_ROW": blocks or per_head or (mask is not None and mask.per_query),
        "MASK_RUN": _mask_run(problem),
        "STAGED_BIAS": False,
        "BACKWARD": False,
        "TRANSPOSED": False,
        "LATENT": False,
        "TILE_RUN": 1,
        "RESIDENT_BLOCKS": 1,
        "TENDS_SUMS": False,
        "SPLIT": config.splits > 1 or problem.source.is_scattered,
        "BATCH_INVARIANT": options.batch_invariant and problem.source.is_scattered,
        "DECODING": False,
        **problem.source.constants(),
        **tiling.constants(),
    }


def _mask_run(problem: Problem) -> int:
    """Returns how many keys' mask values are read at once, or 0 if keys have none of their own."""
    if mask := problem.mask:
        return 0 if mask.broadcast[3] else 1 + mask.in_pairs
    return 0 if problem.blocks else 1


def shared_arguments(problem: Problem, config: Config, operands: Operands) -> dict[str, Argument]:
    """Returns the arguments for ATTENTION_PARAMETERS, less those of the mask and the results."""
    options, sizes, tiling = problem.options, problem.sizes, config.tiling
    # The scheduler interleaves the heads that share keys, and at the end enough for three waves.
    sharing_keys = sizes.heads // sizes.kv_heads // tiling.packed_heads
    in_last_section: Int = 1
    if problem.is_uneven:
        tiles = sharing_keys * ceil_div(maximum(1, operands.longest_query), tiling.queries)
        in_last_section = ceil_div(3 * tiling.workers(problem.gpu), tiles) * sharing_keys
    names = "q", "k", "v", "k_rope", "query_starts", "key_starts", "seed"
    return (
        {name: getattr(operands, name) for name in names}
        | operands.extras
        | {
            "tile_counter": operands.tile_counter if config.claims_tiles else None,
            "left": min(options.left or 0, MAX_TOKENS),
            "right": min(options.right or 0, MAX_TOKENS),
            "top_left": options.top_left,
            "scale": options.scale,
            "softcap": options.softcap or 0.0,
            "dropout_threshold": dropout.threshold(options.dropout_p),
            "dropout_scale": dropout.scale(options.dropout_p),
            "splits": config.splits,
            "heads_per_section": sharing_keys if problem.is_uneven else 1,
            "heads_in_last_section": in_last_section,
            "multiprocessors": problem.gpu.multiprocessors,
        }
    )
