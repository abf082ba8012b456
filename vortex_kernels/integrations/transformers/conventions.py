"""What a model expects of its attention function, read from the model's own classes.

transformers has two sets of conventions. With SDPA's, a mask is boolean, and with no mask a flag
decides causality. With eager's, a mask is added to the scores, and no mask hides nothing.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
from typing import Any

import torch

from vortex_kernels import torch_private

_NAMES_SDPA = re.compile(r"""["']sdpa["']""")
_TESTS_SDPA = re.compile(rf"implementation (==|!=|in|not in) .*{_NAMES_SDPA.pattern}")


@torch_private.constant_when_compiled
def follows_sdpa(config_class: type) -> bool:
    """Whether all its models say that they work with "sdpa", and none is seen to test for it."""
    return _traits(config_class)["follows_sdpa"]


@torch_private.constant_when_compiled
def takes_boolean_masks(config_class: type) -> bool:
    """Whether their source also shows that they never name it. Eager's mask suits any other."""
    return _traits(config_class)["takes_boolean_masks"]


@torch_private.constant_when_compiled
def has_its_own_attention(config_class: type) -> bool:
    """Whether its models would never call the function that was registered."""
    return _traits(config_class)["has_its_own_attention"]


@torch_private.constant_when_compiled
def eager_parameters(attention_class: type) -> tuple[str, ...]:
    """The names that the model's own eager attention function takes."""
    return _eager_parameters(attention_class)


def forget() -> None:
    """A model class that was defined since may share a configuration class with an earlier one."""
    _traits.cache_clear()


@functools.cache
def _traits(config_class: type) -> dict[str, bool]:
    is_config = hasattr(config_class, "sub_configs")  # Other callers get what they would of SDPA.
    models = _models(config_class) if is_config else []
    modules = _source_modules(models)
    sources = list(map(_source_of, modules))
    promised = all(model._supports_sdpa for model in models) if models else not is_config
    uses_interface = any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)
    return {
        "follows_sdpa": promised and not any(x and _TESTS_SDPA.search(x) for x in sources),
        "takes_boolean_masks": promised and all(x and not _NAMES_SDPA.search(x) for x in sources),
        "has_its_own_attention": not uses_interface and any(map(_has_attention_layer, modules)),
    }


@functools.cache
def _eager_parameters(attention_class: type) -> tuple[str, ...]:
    return tuple(
        parameter
        for module in _source_modules([attention_class])
        for name, function in vars(module).items()
        if "eager_attention" in name and inspect.isfunction(function)
        for parameter in inspect.signature(function).parameters
    )


def _models(config_class: type) -> list[Any]:
    """The model classes that take this configuration, or the one that it is derived from."""
    from transformers import PreTrainedConfig, PreTrainedModel

    known = [PreTrainedModel]
    for model in known:
        known += [each for each in model.__subclasses__() if each not in known]
    taken = set(config_class.__mro__) - set(PreTrainedConfig.__mro__)
    return [model for model in known if model.config_class in taken]


def _source_modules(classes: list[Any]) -> set[types.ModuleType]:
    """Where the classes and their bases are defined, apart from torch and transformers' core."""
    names = {base.__module__ for cls in classes for base in cls.__mro__}
    return {
        sys.modules[name]
        for name in names & sys.modules.keys()
        if name.partition(".")[0] not in ("builtins", "torch", "transformers")
        or name.startswith("transformers.models.")
    }


def _source_of(module: types.ModuleType) -> str | None:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):  # A notebook has none.
        return None


def _has_attention_layer(module: types.ModuleType) -> bool:
    return "modeling_" in module.__name__ and any(
        isinstance(each, type)
        and issubclass(each, torch.nn.Module)
        and each.__module__ == module.__name__
        and "Attention" in each.__name__
        for each in vars(module).values()
    )
