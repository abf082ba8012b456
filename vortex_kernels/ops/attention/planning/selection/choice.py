"""From a problem to its kernel and launches: by the cost model, or as it was tuned."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.steps import Step
from vortex_kernels.ops.attention.call.limits import MAX_UNITS
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels import Kernel, kernel_for
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.kernels.tiling import Config
from vortex_kernels.ops.attention.planning.selection import cost_model, precision, saved


class Choice(NamedTuple):
    """A kernel and its launches for a problem, whose precision is never "auto"."""

    kernel: Kernel[Any]
    problem: Problem
    configs: tuple[Config, ...]

    def steps(self) -> list[Step]:
        return self.kernel.steps(self.problem, self.configs, Operands(self.problem))

    def steps_for_any_batch(self) -> list[Step]:
        """Returns the steps of every tiling that a call on the same cache of pages could take."""
        return [
            step._replace(title=f"{step.title} in tiles of {tiling.rows} rows")
            for tiling in cost_model.for_any_lengths(self.kernel, self.problem)
            for step in self._replace(configs=(self.configs[0]._replace(tiling=tiling),)).steps()
        ]

    def with_config(self, config: Config) -> Choice:
        """Returns the choice with a tuned config. The model's own may stand for two launches."""
        own = cost_model.alternatives(self.kernel, self.problem)[0]
        configs = cost_model.choose(self.kernel, self.problem) if config == own else (config,)
        return self._replace(configs=configs)


def choose(problem: Problem, tuned_on: str | None = None) -> Choice:
    """Returns the choice. `tuned_on` is the GPU model whose results for these lengths count."""
    if problem.options.precision == "auto":
        rounds = kernel_for(problem).timed_against_int8 and precision.int8_is_faster(problem)
        options = replace(problem.options, precision="int8" if rounds else "exact")
        problem = problem._replace(options=options)
    kernel = kernel_for(problem)
    choice = Choice(kernel, problem, cost_model.choose(kernel, problem))
    if tuned_on and (config := saved.recall(tuned_on, kernel, problem)):
        choice = choice.with_config(config)
    first = choice.configs[0]
    if (units := cost_model.tile_count(problem, first.tiling) * first.splits) > MAX_UNITS:
        raise UnsupportedInput(f"q makes about {units} tiles; accepted: up to 2^30")
    return choice
