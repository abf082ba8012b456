"""What every attention kernel is: its features, its tilings, and the steps of a call."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch

from vortex_kernels.jit.binding.steps import Argument, Int, Step, ceil_div, maximum
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes
from vortex_kernels.ops.attention.limits import MAX_TOKENS
from vortex_kernels.ops.attention.paged.tensors import Scaling
from vortex_kernels.ops.attention.problem import Pages, Problem
from vortex_kernels.ops.attention.reference import dropout
from vortex_kernels.ops.attention.steps import mask_summary, pages, split_keys, variant
from vortex_kernels.ops.attention.steps.views import Views

# What the shared score step, scheduler and epilogue give to every kernel that is built on them.
SHARED_FEATURES = frozenset(
    ["left", "right", "top_left", "softcap", "return_lse", "static", "mask", "sinks", "packed"]
) | {"variant"}
EXACT_FEATURES = SHARED_FEATURES | {"exact", "dropout_p", "ALiBi"}
BARRIER_BYTES = 1024  # of shared memory, with the queue of tiles
# Below this, folding the scale into the exponent would overflow the softmax's slack.
_SMALLEST_FOLDED_SCALE = 1e-30


class Declared:
    """What a kernel of either direction says of itself."""

    source: ClassVar[str]  # under kernels_cu
    features: ClassVar[frozenset[str]]  # A problem with any other is never given to it.
    persistent = True  # Each thread block works through many tiles.
    takes_all_keys = False  # A tile skips no block, and its keys are never split.

    def takes(self, problem: Problem) -> bool:
        return problem.features <= self.features and self.runs_on(problem.gpu)

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.is_supported if "portable" in self.features else gpu.is_hopper

    def __repr__(self) -> str:
        return self.source


class Kernel(Declared, abc.ABC):
    """A forward kernel. Its entry point is `attend`."""

    tile_start_keys = 128  # The start of a tile takes as long as this many keys.
    parts_last_wave = False  # A nearly empty last wave may have a launch of its own.

    @abc.abstractmethod
    def tilings(self, needs: Needs) -> Iterable[Tiling]:
        """Those that the cost model chooses from, tallest first. They were measured on an H100."""

    def worth_timing(self, needs: Needs, queries: int) -> Iterable[Tiling]:
        """Those that tuning tries."""
        return self.tilings(needs)

    @abc.abstractmethod
    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        """Beside those that all kernels have."""

    def prepare(
        self, problem: Problem, tiling: Tiling, views: Views, attend: Step
    ) -> tuple[list[Step], dict[str, Argument]]:
        """The steps that go before `attend`, and the arguments that they add to it or replace."""
        return [], {}

    def shared_bytes(self, tiling: Tiling, needs: Needs) -> int:
        query_row, value_row = row_bytes(needs.head_dim), row_bytes(needs.value_dim)
        held = tiling.query_stages * query_row + tiling.staged_output * value_row
        per_key = self.bytes_per_key(tiling, needs) + tiling.staged_bias * 2 * tiling.rows
        streamed = tiling.stages * tiling.keys * per_key
        return tiling.rows * held + streamed + BARRIER_BYTES

    def bytes_per_key(self, tiling: Tiling, needs: Needs) -> int:
        """Of K and V in shared memory."""
        return row_bytes(needs.head_dim) + row_bytes(needs.value_dim)

    def fits(self, tiling: Tiling, needs: Needs) -> bool:
        return self.shared_bytes(tiling, needs) <= needs.gpu.shared_bytes

    def steps(self, problem: Problem, configs: Sequence[Config], views: Views) -> list[Step]:
        """All the launches of a call, in order.

        Unless they are baked in or packed, the lengths are gone from `problem`, so that plans can
        share their steps. Whatever depends on them is decided in `configs`.
        """
        sorts = configs[0].sorts_tiles
        summaries = mask_summary.Summaries(problem, views, not self.takes_all_keys, sorts)
        header, masks = variant.header_and_arguments(problem.variant, views)
        masks |= summaries.arguments(configs[0].tiling)
        steps = summaries.steps
        prepared: dict[str, Argument] = {}
        for config in configs:
            rows = config.start, config.end
            out, lse = views.out.narrowed(2, *rows), views.lse and views.lse.narrowed(2, *rows)
            merge, targets = split_keys.steps(out, lse, config.splits)
            arguments = shared_arguments(problem, config, views) | masks | targets
            if problem.pages:
                arguments |= pages.arguments(problem, problem.pages, config)
            constants = shared_constants(problem, config) | self.own_constants(problem, config)
            attend = Step(self.source, "attend", constants, arguments, problem.title, header)
            if config.start == 0:
                before, prepared = self.prepare(problem, config.tiling, views, attend)
                steps += before
            arguments = arguments | {"q": views.q.narrowed(2, *rows)} | prepared
            steps += [attend._replace(arguments=arguments), *merge]
        return steps


def shared_constants(problem: Problem, config: Config) -> dict[str, Constant]:
    """See kernels_cu/attention/common/constants.cuh."""
    sizes, options, mask, tiling = problem.sizes, problem.options, problem.mask, config.tiling
    baked = options.static and (config.start, config.end) == (0, None)
    softcap, blocks = options.softcap is not None, problem.blocks is not None
    alibi = problem.alibi_rank > 0
    biased = (mask is not None and mask.is_bias) or problem.changes_scores or alibi
    cache = problem.pages or Pages(0)
    scaled = cache.fp8 or cache.k_scaling != Scaling()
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
        "ALIBI": alibi,
        "SCALE_FIRST": softcap or biased or scaled or options.scale < _SMALLEST_FOLDED_SCALE,
        "DROPOUT": options.dropout_p > 0,
        "SINKS": problem.sink_dtype is not None,
        "SINK_T": problem.sink_dtype or torch.float32,
        "MASK": mask is not None or blocks,
        "MASK_T": mask.dtype if mask else torch.bool,
        "MASK_PER_ROW": blocks or per_head or (mask is not None and mask.per_query),
        "MASK_RUN": _mask_run(problem),
        "STAGED_BIAS": tiling.staged_bias,
        "TRANSPOSED": False,
        "PAGED": problem.pages is not None,
        "PAGE_SIZE": cache.size,
        "FP8_CACHE": cache.fp8,
        "LATENT": False,
        "TILE_ROWS": tiling.rows,
        "TILE_KEYS": tiling.keys,
        "TILE_RUN": 1,
        "PACKED_HEADS": tiling.packed_heads,
        "SPLIT": config.splits > 1 or problem.pages is not None,
        "DECODING": False,
    }


def _mask_run(problem: Problem) -> int:
    """How many keys' values are read at once. It is 0 where there is no value for each key."""
    if mask := problem.mask:
        return 0 if mask.broadcast[3] else 1 + mask.in_pairs
    return 0 if problem.blocks else 1


def shared_arguments(problem: Problem, config: Config, views: Views) -> dict[str, Argument]:
    """By their names in ATTENTION_PARAMETERS, less those of the mask and of the results."""
    options, sizes, tiling = problem.options, problem.sizes, config.tiling
    # The scheduler interleaves the heads that share keys, and at the end enough for three waves.
    sharing_keys = sizes.heads // sizes.kv_heads // tiling.packed_heads
    in_last_section: Int = 1
    if problem.is_uneven:
        tiles = sharing_keys * ceil_div(maximum(1, views.longest_query), tiling.queries)
        in_last_section = ceil_div(3 * tiling.workers(problem.gpu), tiles) * sharing_keys
    names = "q", "k", "v", "k_rope", "sinks", "query_starts", "key_starts", "seed", "alibi_slopes"
    return {name: getattr(views, name) for name in names} | {
        "tile_counter": views.tile_counter if config.claims_tiles else None,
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
