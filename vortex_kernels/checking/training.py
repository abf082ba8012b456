"""Turns a model into a function that also returns its gradients, so that they are judged too."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.checking.outcome import Parts, tensors_in
from vortex_kernels.checking.referee import Function
from vortex_kernels.checking.weights import Named
from vortex_kernels.checking.workspace import Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.torch_private import pytree


class Training:
    """Adds random gradients of a model's outputs to a workspace, as its last argument.

    The inputs that get gradients are those that require one, or if none does, all that are floats.
    """

    def __init__(self, model: Function, workspace: Workspace) -> None:
        floats = [copy for copy in workspace.copies if copy.tensor.is_floating_point()]
        learned = [copy for copy in floats if copy.needs_gradient] or floats
        names = {id(copy.tensor): copy.name for copy in learned}
        self._names = [names.get(id(x), "") for x in pytree.tree_leaves(workspace.arguments)]
        outputs = tensors_in(workspace.run(lambda *x: self._forward(model, x)[0]))
        upstream = {
            name: workspace.add(f"the gradient given for {name}", torch.randn_like(x.detach()))
            for name, x in outputs.items()
            if x.requires_grad
        }
        if not upstream:
            raise UnsupportedInput("backward is True, but no output of model has a gradient")
        workspace.arguments.append(upstream)

    def step_of(self, model: Function, weights: Named) -> Function:
        """Returns both passes of a model as one function. `weights` are those that may learn."""

        def step(*arguments: Any) -> Parts:
            result, leaves = self._forward(model, arguments[:-1])
            leaves |= {name: x for name, x in weights.items() if x.requires_grad}
            outputs, upstream = tensors_in(result), arguments[-1]
            names = [k for k, x in outputs.items() if x.requires_grad and k in upstream]
            names = [name for name in names if outputs[name].shape == upstream[name].shape]
            found: Any = [None] * len(leaves)
            if names:
                ends, seeds = ([each[name] for name in names] for each in (outputs, upstream))
                found = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True)
            gradients = {
                f"the gradient of {name}": x for name, x in zip(leaves, found, strict=True)
            }
            return Parts({"output": result, **gradients})

        return step

    def _forward(self, model: Function, arguments: tuple[Any, ...]) -> tuple[Any, Named]:
        """Returns the model's result, and the inputs that it can be differentiated by."""
        flat, layout = pytree.tree_flatten(arguments)
        pairs = list(zip(self._names, flat, strict=True))
        leaves = {name: x.detach().requires_grad_() for name, x in pairs if name}
        with torch.inference_mode(False), torch.enable_grad():
            return model(
                *pytree.tree_unflatten([leaves.get(k, x) for k, x in pairs], layout)
            ), leaves
