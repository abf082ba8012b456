"""Compares "vortex" with "eager" on every model type of transformers that can be made tiny.

    python -m tests.integrations.transformers.sweep [--device cuda] [--jobs N] [TYPE ...]

It exits with 1 if a type is wrong, or fails with anything but `UnsupportedInput`.
"""

import argparse
import collections
import concurrent.futures
import functools
import inspect
import multiprocessing
import os
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import vortex_kernels as vk
from tests.integrations.transformers import tiny
from vortex_kernels.integrations.transformers import register
from vortex_kernels.integrations.transformers.documents import Documents

TOLERANCE = 1e-3


class Verdict(NamedTuple):
    """`kind` is one of these:

    - equal; or unused, where the model is equal and has made no call of ours
    - leaky: it differs when padded, and on "eager" too the padding changes the other tokens
    - refused, by `UnsupportedInput`; unbuilt, where no tiny model could be made; WRONG; FAILED
    """

    kind: str
    detail: str
    cases: tuple = ()


def compare(model_type, device="cpu", **changes):
    """`changes` go into the configuration."""
    register()
    torch.manual_seed(0)
    try:
        config, eager, inputs = _working_model(model_type, device, changes)
    except Exception as error:
        return Verdict("unbuilt", _brief(error))
    try:
        ours = tiny.build(config, "vortex").to(device)
        ours.load_state_dict(eager.state_dict())
        with vk.override_sdpa() as report:
            errors = _errors(ours, eager, inputs)
    except vk.UnsupportedInput as error:
        return Verdict("refused", _brief(error))
    except Exception as error:
        return Verdict("FAILED", _brief(error))
    wrong = {case: f"{error:.1e}" for case, error in errors.items() if not error < TOLERANCE}
    kind = "WRONG" if wrong else "equal" if report.calls else "unused"
    if wrong and all(case.startswith("padded") for case in wrong) and _reads_padding(eager, inputs):
        kind = "leaky"
    return Verdict(kind, str(wrong or f"{max(errors.values()):.0e}"), tuple(errors))


def _working_model(model_type, device, changes):
    failure = None
    for config in tiny.configs(model_type, **changes):
        try:
            model = tiny.randomised(config)
        except Exception as error:
            failure = failure or error
            continue
        for inputs in tiny.inputs(model):
            try:  # On the CPU, where a bad index is an exception and spoils nothing.
                if _flat(_forward(model, inputs)).isfinite().all():
                    return config, model.to(device), {n: x.to(device) for n, x in inputs.items()}
            except Exception as error:
                failure = failure or error
    raise failure or LookupError("no input is known")


def _errors(ours, eager, inputs):
    """Of each case that "eager" can run."""
    errors = {}
    for case, run in _cases(eager, inputs).items():
        try:
            expected = _flat(run(eager))
        except Exception:
            continue
        if expected.isfinite().all():
            errors[case] = float((_flat(run(ours)) - expected).norm() / (expected.norm() + 1e-30))
    return errors


def _reads_padding(eager, inputs):
    batch = _cases(eager, inputs)["padded forward"].keywords["inputs"]
    other = batch | {"input_ids": batch["input_ids"] + 1 - batch["attention_mask"]}
    return not torch.allclose(*(_flat(_forward(eager, each)) for each in (batch, other)), atol=1e-5)


def _cases(model, inputs):
    names = inspect.signature(model.forward).parameters
    batches = {"": inputs}
    main = inputs.get("input_ids", inputs.get("input_values"))
    if "attention_mask" in names and main is not None and main.dim() == 2:
        shown = torch.ones_like(main, dtype=torch.long)
        shown[1, -main.shape[1] // 3 :] = 0
        # A model with logits_to_keep is a decoder, which is padded on the left.
        batches["padded "] = inputs | {
            "attention_mask": shown.flip(1) if "logits_to_keep" in names else shown
        }
    cases = {"as in training": functools.partial(_forward, inputs=inputs, with_grad=True)}
    for label, batch in batches.items():
        cases[f"{label}forward"] = functools.partial(_forward, inputs=batch)
        if "logits_to_keep" in names:
            kept = batch | {"logits_to_keep": 4}
            cases[f"{label}logits_to_keep"] = functools.partial(_forward, inputs=kept)
        for cache in ("dynamic", "static") if model.can_generate() else ():
            cases[f"{label}{cache} cache"] = functools.partial(_generate, inputs=batch, cache=cache)
    if "input_ids" in inputs:
        cases |= _packed_cases(inputs, names, model._supports_attention_backend)
    return cases


def _packed_cases(inputs, names, passes_them_on):
    """The text comes with the offsets of its documents, which models pass to all their parts."""
    rows, length = inputs["input_ids"].shape

    def offsets(*ends):
        starts = torch.tensor([0, *ends], device=inputs["input_ids"].device).int()
        return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}

    first = {name: x[: len(x) // rows] for name, x in inputs.items()}
    batches = {
        "one document": first | offsets(length),
        "a document in each row": inputs | offsets(length, 2 * length),
    }
    cases = {case: functools.partial(_forward, inputs=batch) for case, batch in batches.items()}
    if passes_them_on and "position_ids" in names and "use_cache" in names and len(inputs) == 1:
        cases["packed"] = functools.partial(_packed, inputs=inputs, **offsets(length, 2 * length))
    return cases


def _packed(model, inputs, **offsets):
    """Both rows as one. "eager" finds the documents by their positions, and ours by offsets."""
    tokens = inputs["input_ids"]
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(1, len(tokens))
    row = {"input_ids": tokens.view(1, -1), "position_ids": positions, **offsets}
    if model.config._attn_implementation != "eager":
        # An indexer only finds them by their positions, as does a model that drops the offsets.
        if not hasattr(model.config, "index_topk"):
            with mock.patch.object(Documents, "of", wraps=Documents.of) as asked:
                found = _forward(model, row | {"attention_mask": torch.ones_like(positions)})[:1]
            if any("cu_seq_lens_q" in call.args[0] for call in asked.call_args_list):
                return found
        return _forward(model, row | {"use_cache": False})[:1]
    found, apart = (_forward(model, x | {"use_cache": False})[:1] for x in (row, inputs))
    torch.testing.assert_close(_flat(found), _flat(apart))  # Or the model cannot be packed.
    return found


def _forward(model, inputs, with_grad=False):
    """The outputs, less the rows of padding."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(with_grad):
        outputs, shown = model(**inputs), inputs.get("attention_mask")
    values = outputs.values() if isinstance(outputs, dict) else outputs
    return [
        (x[shown.bool()] if shown is not None and x.shape[:2] == shown.shape else x).detach()
        for x in values
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    ]


def _generate(model, inputs, cache):
    torch.manual_seed(0)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    return model.generate(**inputs, **options, cache_implementation=cache).logits


def _flat(tensors):
    """Each tensor counts alike, and the marks of hidden classes not at all."""
    rows = [x.double().flatten() for x in tensors if x.numel()]
    return torch.cat([x.masked_fill(x.abs() > 1e8, 0) / len(x) ** 0.5 for x in rows])


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


def _start_worker():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", default=tiny.model_types())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configurations name a backbone on the hub.
    counts, context = collections.Counter(), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context, _start_worker) as pool:
        verdicts = pool.map(functools.partial(compare, device=options.device), options.types)
        for model_type, verdict in zip(options.types, verdicts, strict=True):
            counts[verdict.kind] += 1
            cases = f"{len(verdict.cases)} cases"
            print(f"{model_type:<40}{verdict.kind:<9}{cases}  {verdict.detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())
