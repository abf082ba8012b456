"""Enters our name in transformers' tables."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.sdpa.scopes import Settings
from vortex_kernels.integrations.transformers import conventions, packing
from vortex_kernels.integrations.transformers.attend import attend
from vortex_kernels.integrations.transformers.masks import make_mask
from vortex_kernels.ops.attention.api.backend import Precision, check_precision, check_switches

_names: set[str] = set()


def register(name: str = "vortex", precision: Precision = "exact", *, wait: bool = True) -> None:
    """Lets a model be made or loaded with `attn_implementation=name`.

    Register each precision that you want under a name of its own. With `wait=False`, PyTorch serves
    a call whose kernel is not built yet, as in `override_sdpa`.
    """
    _check_version()
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.generation import GenerationMixin
    from transformers.masking_utils import sdpa_mask

    check_precision(precision)
    check_switches(wait=wait)
    if not isinstance(name, str) or not re.fullmatch(
        r"(?!.*(flash|sdpa|flex|eager|paged))\w+", name
    ):
        raise UnsupportedInput(
            f"name is {name!r}; accepted: letters, digits and '_', without the words flash, sdpa, "
            "flex, eager or paged, to which transformers gives a meaning"
        )
    AttentionInterface.register(name, functools.partial(attend, Settings(precision, wait)))
    # Without one, padding is silently dropped.
    AttentionMaskInterface.register(name, functools.partial(make_mask, sdpa_mask))
    if not _names:
        check = PreTrainedModel.get_correct_attn_implementation
        PreTrainedModel.get_correct_attn_implementation = _with_refusals(check)
        start = GenerationMixin.init_continuous_batching
        GenerationMixin.init_continuous_batching = _without_our_names(start)
    _names.add(name)


def _check_version() -> None:
    remedy = "this needs transformers 5.4 or later: pip install 'transformers>=5.4'"
    try:
        import transformers
        from packaging.version import Version  # transformers brings it.
    except ImportError as error:
        raise ImportError(remedy) from error
    if Version(transformers.__version__).release < (5, 4):  # Its masks take other arguments.
        raise ImportError(f"transformers is {transformers.__version__}, and {remedy}")


def _with_refusals(check: Callable[..., str]) -> Callable[..., str]:
    """Some models look their attention class up in a table of their own, and would raise KeyError.

    transformers runs `check` before a model builds its layers, so a refusal is entered there then.
    """

    @functools.wraps(check)
    def checked(model: object, *arguments: Any, **keywords: Any) -> str:
        if (name := check(model, *arguments, **keywords)) in _names:
            conventions.forget()
            for module in {sys.modules.get(cls.__module__) for cls in type(model).__mro__}:
                if module:
                    packing.pack_towers(module, _names)
                for table in list(getattr(module, "__dict__", {}).values()):
                    if isinstance(table, dict) and isinstance(table.get("eager"), type):
                        table.setdefault(name, functools.partial(_refuse, table["eager"]))
        return name

    return checked


def _without_our_names(start: Callable[..., Any]) -> Callable[..., Any]:
    """Continuous batching knows only its own names, and may swap another for flash attention."""

    @functools.wraps(start)
    def checked(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if (name := model.config._attn_implementation) in _names:
            raise UnsupportedInput(
                f"attn_implementation is {name!r}, which transformers' continuous batching does "
                "not take. Use 'flash_attention_2' under `vortex-kernels run`. "
                "Or use 'sdpa' with ContinuousBatchingConfig(auto_switch_to_flash=False), "
                "or 'paged|sdpa' where that option does not exist, and generate inside "
                "`with vortex_kernels.override_sdpa(all_threads=True):`."
            )
        return start(model, *arguments, **keywords)

    return checked


def _refuse(attention_class: type, *_: object, **__: object) -> NoReturn:
    raise UnsupportedInput(
        f"{attention_class.__name__} does not use transformers' attention interface; load its "
        "model with the default attn_implementation. For one part of a model, give a dict such as "
        "{'text_config': 'vortex', 'vision_config': 'eager'}."
    )
