"""`use_sparse_mla` against each model's own "eager" attention."""

import copy

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error

transformers = pytest.importorskip("transformers")

from tests.integrations.transformers.test_packing import assert_same_training  # noqa: E402
from vortex_kernels.integrations.transformers import (  # noqa: E402
    sparse_layer,
    sparse_models,
    use_sparse_mla,
)

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
pytestmark = pytest.mark.skipif(
    not sparse_models.VERSIONS[0] <= VERSION <= sparse_models.VERSIONS[1],
    reason="use_sparse_mla refuses this version of transformers",
)

SIZES = {"vocab_size": 90, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2}
SIZES |= {"q_lora_rank": 32, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
# With many heads no logit is exactly 0, so there is no tie for torch's top-k to break its own way.
SIZES |= {"v_head_dim": 12, "index_n_heads": 32, "index_head_dim": 16, "index_topk": 5}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None}
OWN = {
    "deepseek_v32": {},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2},
}


@pytest.fixture(params=OWN)
def pair(request):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **SIZES, **OWN[request.param])
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    use_sparse_mla(ours := copy.deepcopy(eager.eval()))
    for block in ours.model.layers:
        block.self_attn.expand_kv = None
    return ours, eager


def batch():
    """Returns rows that are whole, padded on the left, and padded in the middle and at the end."""
    mask = torch.ones(3, 20, dtype=torch.long)
    mask[1, :6], mask[2, 8:11], mask[2, 18:] = 0, 0, 0
    return {"input_ids": torch.randint(1, 90, (3, 20)), "attention_mask": mask}


@pytest.mark.parametrize("padded", [False, True])
def test_logits_and_gradients(pair, padded):
    ids, mask = batch().values()
    kept = mask.bool() if padded else ...
    assert_same_training(*pair, lambda x: x(ids, mask if padded else None).logits[kept], 1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}],
    ids=["dynamic", "static", "beams"],
)
def test_generate(pair, options):
    given = {name: x[:2] for name, x in batch().items()}
    given |= {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    ours, eager = pair
    found = ours.generate(**given, **options)
    expected = eager.generate(**given, num_beams=options.get("num_beams", 1), use_cache=False)
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits).double()) < 1e-4


@pytest.mark.parametrize("by", ["offsets", "positions"])
def test_packed_documents_stay_apart(pair, by):
    (ours, eager), lengths = pair, [9, 1, 14]
    ids = torch.randint(1, 90, (1, 24))
    given = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    starts = torch.tensor([0, 9, 10, 24])
    offsets = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    given |= offsets if by == "offsets" else {"use_cache": False}
    expected = torch.cat([eager(each).logits for each in ids.split(lengths, 1)], 1)
    assert error(ours(ids, **given).logits, expected.double()) < 1e-4


def test_a_checkpointed_copy_that_is_changed_twice(pair):
    ours, eager = copy.deepcopy(pair[0]).train(), pair[1]
    use_sparse_mla(ours)
    ours.gradient_checkpointing_enable()
    assert ours.state_dict().keys() == eager.state_dict().keys()
    ids = batch()["input_ids"]
    assert_same_training(ours, eager, lambda x: x(ids, use_cache=False).logits, 1e-4)


@pytest.mark.parametrize("how", ["compiled", "autocast"])
def test_other_ways_to_run(pair, how):
    (ours, _), given = pair, batch() | {"use_cache": False}
    for block in ours.model.layers:  # Rounding must not change which keys are chosen.
        if block.self_attn.indexer and how == "autocast":
            block.self_attn.indexer.index_topk = 20
    expected = ours(**given).logits.double()
    model = torch.compile(ours, fullgraph=True, backend="aot_eager") if how == "compiled" else ours
    with torch.autocast("cpu", enabled=how == "autocast"):
        assert error(model(**given).logits, expected) < (0.05 if how == "autocast" else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OWN)
def test_the_kernels_train_and_generate_as_the_cpu_does(kind, monkeypatch):
    """Rounding moves a few keys across the cut, so the CPU is given the GPU's choice."""
    torch.manual_seed(0)
    sizes = SIZES | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "initializer_range": 0.05}
    sizes |= {"index_head_dim": 128, "index_topk": 70}
    config = transformers.AutoConfig.for_model(kind, **sizes, **OWN[kind])
    use_sparse_mla(ours := transformers.AutoModelForCausalLM.from_config(config).bfloat16())
    on_cpu, choices = copy.deepcopy(ours).float(), []

    def select_keys(q, *others, **options):
        own = vk.select_keys(q, *others, **options)
        if q.is_cuda:
            choices.append(own.cpu())
            return own
        assert (own[..., None] == choices[0][:, None]).any(-1).float().mean() > 0.98
        return choices.pop(0)

    monkeypatch.setattr(sparse_layer, "select_keys", select_keys)
    ids, mask = torch.randint(1, 90, (2, 200)), torch.ones(2, 200, dtype=torch.long)
    mask[1, :30] = 0

    def run(model):
        own, kept = ids.to(model.device), mask.to(model.device)
        first = model(own[:, :-1], kept[:, :-1], use_cache=True)
        last = model(own[:, -1:], kept, past_key_values=first.past_key_values)
        (out := torch.cat([first.logits, last.logits], 1)[kept == 1]).square().mean().backward()
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        return out.cpu(), torch.cat(gradients).cpu()

    for found, expected in zip(run(ours.cuda()), run(on_cpu), strict=True):
        assert error(found, expected.double()) < 0.03
    assert ours.generate(ids.cuda(), max_new_tokens=3).shape == (2, 203)


def test_what_cannot_be_honoured_is_refused(pair):
    ours, ids = pair[0], batch()["input_ids"]
    for options, message in (
        ({"output_attentions": True}, "output_attentions is True"),
        ({"attention_mask": torch.ones(3, 1, 20, 20)}, r"not \[batch, keys\]"),
        ({"is_causal": False}, "is_causal is False"),
    ):
        with pytest.raises(vk.UnsupportedInput, match=message):
            ours(ids, **options)
    ours.train().model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(vk.UnsupportedInput, match="attention_dropout is 0"):
        ours(ids)


def test_another_model_or_version_is_refused(monkeypatch):
    with pytest.raises(vk.UnsupportedInput, match="model is a Linear"):
        use_sparse_mla(torch.nn.Linear(1, 1))
    monkeypatch.setattr("transformers.__version__", "6.0.0")
    with pytest.raises(vk.UnsupportedInput, match=r"transformers is 6\.0\.0"):
        use_sparse_mla(torch.nn.Linear(1, 1))
