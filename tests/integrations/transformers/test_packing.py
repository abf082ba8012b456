"""Packed documents reach the kernel as offsets: with no square mask, and in one call."""

import inspect

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error

transformers = pytest.importorskip("transformers")

from tests.integrations.transformers.test_conventions import tiny_pair  # noqa: E402
from vortex_kernels.integrations.transformers import documents, masks, packing, register  # noqa: E402


@pytest.fixture(autouse=True)
def registered():
    register()


def assert_same_training(ours, eager, run, tolerance):
    results = []
    for model in (ours, eager):
        (out := run(model)).float().square().mean().backward()
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        results.append((out, torch.cat(gradients)))
    for found, expected in zip(*results, strict=True):
        assert error(found, expected.double()) < tolerance


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 4}), ("gpt_oss", {"sliding_window": 4})],
    ids=["all", "window", "sinks"],
)
@pytest.mark.parametrize(("rows", "with_offsets"), [(1, True), (2, False)])
def test_training_builds_no_mask(device, monkeypatch, model_type, changes, rows, with_offsets):
    ours, eager = tiny_pair(model_type, device, **changes)
    ours.to(torch.bfloat16 if device == "cuda" else torch.float32)
    eager.load_state_dict(ours.state_dict())
    lengths = 9, 1, 14, 17, 7
    is_blind = model_type == "gpt_oss" and '"position_ids"' not in inspect.getsource(
        ours.model.forward
    )
    positions = torch.cat([torch.arange(n) for n in lengths]).to(device).view(rows, -1)
    given = {"input_ids": torch.randint_like(positions, 5, 90), "position_ids": positions}
    if with_offsets:
        starts = torch.tensor([0, 9, 10, 24, 41, 48], device=device)
        given |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    elif is_blind:
        pytest.skip("in this version, the model makes its masks without position_ids")

    def run(model):
        if model is ours:
            return model(**given, use_cache=False).logits.flatten(0, 1)
        each = given["input_ids"].view(1, -1).split(lengths, 1)
        return torch.cat([model(document).logits[0] for document in each])

    monkeypatch.setattr(documents.Documents, "mask", None)
    made, make = [], masks._unbuilt
    monkeypatch.setattr(masks, "_unbuilt", lambda *x: made.append(make(*x)) or made[-1])
    assert_same_training(ours, eager, run, 0.05 if device == "cuda" else 1e-4)
    assert made and (any if is_blind else all)(x.packed for x in made)
    assert all(x.visible is None and x.built is None for x in made)


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_nor_for_a_window_where_only_offsets_mark_the_documents(
    device, monkeypatch, model_type, with_offsets
):
    """With a cache, transformers does not look for documents itself."""
    ours, eager = tiny_pair(model_type, device, sliding_window=4)
    ours.to(torch.bfloat16 if device == "cuda" else torch.float32)
    eager.load_state_dict(ours.state_dict())
    positions = (torch.arange(48, device=device) % 12).view(1 if with_offsets else 4, -1)
    given = {"input_ids": torch.randint_like(positions, 5, 90), "position_ids": positions}
    if with_offsets:
        starts = torch.arange(0, 49, 12, device=device)
        given |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    monkeypatch.setattr(documents.Documents, "mask", None)
    made, make = [], masks._unbuilt
    monkeypatch.setattr(masks, "_unbuilt", lambda *x: made.append(make(*x)) or made[-1])
    tolerance = 0.05 if device == "cuda" else 1e-4
    assert_same_training(ours, eager, lambda x: x(**given, use_cache=x is ours).logits, tolerance)
    assert made and all(x.visible is None and x.built is None for x in made)


def test_layers_that_need_the_mask_share_one(monkeypatch):
    ours, eager = tiny_pair("llama", "cpu")
    positions, made, make = torch.arange(24).view(2, 12) % 7, [], documents.Documents.mask
    monkeypatch.setattr(packing, "is_quick", lambda *_: False)  # As in fp32 on a GPU.
    monkeypatch.setattr(documents.Documents, "mask", lambda *x: made.append(make(*x)) or made[-1])
    given = {"input_ids": positions + 5, "position_ids": positions, "use_cache": False}
    assert_same_training(ours, eager, lambda x: x(**given).logits, 1e-4)
    assert len(made) == 1


@pytest.mark.parametrize(("model_type", "like"), [("mistral", "sdpa"), ("gpt_oss", "eager")])
def test_a_model_that_reads_the_mask_gets_the_kind_of_its_others(model_type, like):
    ours, theirs = tiny_pair(model_type, "cpu", sliding_window=4)
    theirs.set_attn_implementation(like)
    seen, positions = [], torch.arange(24).view(2, 12) % 7
    for model in (ours, theirs):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, __, named: seen.append(named["attention_mask"].to(torch.float64)),
            with_kwargs=True,
        )
        seen.append(model(positions + 5, position_ids=positions, use_cache=False).logits)
    assert (seen[0] != 0).equal(seen[2] != 0) and error(seen[1], seen[3].double()) < 1e-4


def test_a_vision_tower_makes_one_call_in_each_layer(device):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 64}
    sizes |= {
        "out_hidden_size": 32,
        "patch_size": 2,
        "window_size": 8,
        "fullatt_block_indexes": [1],
    }
    ours, eager = (
        qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(
            qwen.Qwen2_5_VLVisionConfig(**sizes), attn_implementation=name
        ).to(device)
        for name in ("vortex", "eager")
    )
    ours.to(torch.bfloat16 if device == "cuda" else torch.float32)
    eager.load_state_dict(ours.state_dict())
    grids = torch.tensor([[1, 8, 12], [1, 6, 6]], device=device)
    patches, text = torch.randn(132, 24, device=device), torch.tensor([0, 5, 132], device=device)

    def run(model):
        texts = {"cu_seq_lens_q": text, "cu_seq_lens_k": text}
        return model(patches.to(model.dtype), grids, **texts).last_hidden_state

    with vk.override_sdpa() as report:
        assert_same_training(ours, eager, run, 0.05 if device == "cuda" else 1e-4)
    assert report.kernels == {"exact" if device == "cuda" else "reference": 2}
