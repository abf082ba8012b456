"""What a model expects of its attention function, read from the model's own classes.

transformers has two sets of conventions. With SDPA's, a mask is boolean, and with no mask a flag
decides causality. With eager's, a mask is added to the scores, and no mask hides nothing.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from typing import Any

import torch

from vortex_kernels import torch_private


@torch_private.constant_when_compiled
def follows_sdpa(config_class: type) -> bool:
    """Whether all its models say that they work with "sdpa", and none tests for that name."""
    return _traits(config_class)["follows_sdpa"]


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
    beside = [each for module in modules for each in _defined_in(module)]
    codes = _code_of([*models, *beside])
    promised = all(model._supports_sdpa for model in models) if models else not is_config
    uses_interface = any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)
    return {
        "follows_sdpa": promised and not any(map(_names_sdpa, codes)),
        "has_its_own_attention": not uses_interface and any(map(_is_attention_layer, beside)),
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


def _defined_in(module: types.ModuleType) -> list[Any]:
    kinds = type, types.FunctionType
    values = list(vars(module).values())
    return [x for x in values if isinstance(x, kinds) and x.__module__ == module.__name__]


def _code_of(definitions: list[Any]) -> set[types.CodeType]:
    """Returns the code of functions and of methods. A notebook's classes have no source."""
    waiting = [
        getattr(member, "fget", None) or getattr(member, "__func__", member)
        for each in definitions
        for member in (vars(each).values() if isinstance(each, type) else [each])
    ]
    seen = set()
    for each in waiting:
        if inspect.isfunction(each) and each not in seen:
            seen.add(each)
            waiting += gc.get_referents(*each.__closure__ or ())  # What a decorator has wrapped.
    homes = {each.__module__ for each in definitions}
    return {each.__code__ for each in seen if each.__globals__.get("__name__") in homes}


def _names_sdpa(code: types.CodeType) -> bool:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and _names_sdpa(constant):
            return True
        group = constant if isinstance(constant, tuple | frozenset) else [constant]
        if any(isinstance(word, str) and word == "sdpa" for word in group):
            return True
    return False


def _is_attention_layer(each: Any) -> bool:
    is_layer = isinstance(each, type) and issubclass(each, torch.nn.Module)
    return is_layer and "Attention" in each.__name__ and "modeling_" in each.__module__
