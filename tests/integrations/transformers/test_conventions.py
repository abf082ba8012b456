"""Any model, known or not, gives what "eager" does, or is refused."""

import collections
import sys

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error, exact
from tests.support import HAS_TORCHSCRIPT
from vortex_kernels.integrations.transformers import masks, register

transformers = pytest.importorskip("transformers")

from tests.integrations.transformers import sweep, tiny  # noqa: E402

SAMPLE = {
    "llama": ("equal", {}),  # promises SDPA's conventions
    "gpt_oss": ("equal", {}),  # does not, and passes its mask on
    "deepseek_v4": ("equal", {}),  # changes its mask
    "pegasus_x": ("equal", {}),  # has a causal mask, but no flag that says so
    "nllb-moe": ("equal", {}),
    "bigbird_pegasus": ("equal", {}),
    "splinter": ("equal", {}),  # has no mask and no flag
    "clap": ("equal", {}),
    "bert": ("equal", {}),  # gets a causal mask from `generate`, against its flag
    "doge": ("equal", {}),  # makes a bias of its mask
    "paligemma": ("equal", {}),  # asks for a causal mask, against its flag
    "gemma4_text": ("equal", {"num_hidden_layers": 12, "num_kv_shared_layers": 2}),  # tests a name
    "deepseek_v32": ("equal", {}),  # chooses its keys by indices
    "whisper": ("equal", {}),
    "vit": ("equal", {}),
    "clip": ("equal", {}),  # passes its text's offsets to its vision tower
    "bart": ("equal", {}),  # and to its decoder
    "t5gemma": ("equal", {}),
    "t5gemma2": ("equal", {}),  # joins a window's mask to a boolean one
    "videoprism": ("refused", {}),  # has a token that its offsets do not count
    "git": ("refused", {}),  # has a table of attention classes
    "bloom": ("refused", {}),  # has attention of its own
}


@pytest.fixture(autouse=True)
def registered():
    register()
    with torch.no_grad():
        yield


def tiny_pair(model_type, device, **changes):
    config = next(tiny.configs(model_type, **changes))
    eager, ours = tiny.randomised(config), tiny.build(config, "vortex")
    ours.load_state_dict(eager.state_dict())
    return ours.to(device), eager.to(device)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_of_the_sweep(device, model_type):
    if model_type not in tiny.model_types():
        pytest.skip("this transformers does not have it")
    kind, changes = SAMPLE[model_type]
    verdict = sweep.compare(model_type, device, **changes)
    assert verdict.kind == kind, verdict


def test_the_sweep_sees_a_wrong_convention(monkeypatch):
    monkeypatch.setattr(masks.conventions, "follows_sdpa", lambda config_class: True)
    transformers.AttentionMaskInterface.register("vortex", transformers.masking_utils.sdpa_mask)
    monkeypatch.setattr(sweep, "register", lambda: None)
    for model_type in ("pegasus_x", "splinter"):
        assert sweep.compare(model_type).kind == "WRONG"


def eager_attention_forward(module, query, key, value, attention_mask, slope=0, **_):
    scores = query @ key.mT / 4 + slope * torch.arange(key.shape[2], device=key.device)
    scores = scores if attention_mask is None else scores + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


def unknown_model(use_mask, promises_sdpa=False, **keywords):
    """A model that transformers has never heard of, on "vortex" and on "eager"."""

    class Config(transformers.PreTrainedConfig):
        pass

    class Model(transformers.PreTrainedModel):
        config_class, _supports_sdpa, is_causal = Config, promises_sdpa, True

        def forward(self, x):
            mask = transformers.masking_utils.create_causal_mask(self.config, x[:, 0], None, None)
            table = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
            attend = table.get_interface(self.config._attn_implementation, eager_attention_forward)
            if self.config._attn_implementation != "sdpa":
                mask = use_mask(mask)
            return attend(self, x, x, x, mask, **keywords)[0]

    return [Model(Config(attn_implementation=name)) for name in ("vortex", "eager")]


def hide_in_place(mask):
    mask[..., 3:, 1] = torch.finfo(mask.dtype).min
    return mask


USES = {
    "passes it on": lambda mask: mask,
    "drops it": lambda mask: None,
    "slices it": lambda mask: mask[:, :, -1:],
    "computes with it": lambda mask: -2 * (mask / torch.finfo(mask.dtype).min),
    "joins it": lambda mask: torch.cat(tensors=[mask[:, :, :5], mask[:, :, 5:].flip(3)], dim=2),
    "moves it": lambda mask: mask.detach().to("cpu", torch.float64).to(mask),
    "changes it in place": hide_in_place,
}


@pytest.mark.parametrize("promises_sdpa", [False, True])
@pytest.mark.parametrize("use", USES)
def test_an_unknown_model(device, use, promises_sdpa):
    ours, eager = unknown_model(USES[use], promises_sdpa)
    x = torch.randn(2, 2, 20, 16, device=device)
    assert error(ours(x), eager(x).double()) < 1e-4


def test_an_option_that_only_the_models_eager_function_knows():
    ours, _ = unknown_model(USES["passes it on"], slope=0.5)
    with pytest.raises(vk.UnsupportedInput, match="passes slope"):
        ours(torch.randn(2, 2, 20, 16))


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.halved
def test_a_mask_that_is_passed_on_is_never_built(device, monkeypatch, model_type, padded, how):
    ours, eager = tiny_pair(model_type, device)
    inputs = {"input_ids": torch.randint(5, 90, (2, 24), device=device), "use_cache": False}
    if padded:
        inputs["attention_mask"] = (torch.arange(24, device=device) < 20).expand(2, -1)
    if how == "exported":
        ours = torch.export.export(ours, (), inputs).module()
    monkeypatch.setattr(masks, "_additive", None)
    if how == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=model_type != "gpt_oss", backend="aot_eager")
    assert error(ours(**inputs).logits, eager(**inputs).logits.double()) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_nor_under_checkpointing_and_hooks(device, monkeypatch, reentrant):
    ours, eager = tiny_pair("gemma2", device)
    monkeypatch.setattr(masks, "_additive", None)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in ours.model.layers:  # As accelerate's do.
        layer.register_forward_pre_hook(
            lambda _, args, named: (
                args,
                named | {"attention_mask": named["attention_mask"].to(device)},
            ),
            with_kwargs=True,
        )
    tokens = torch.randint(5, 90, (2, 24), device=device)
    with torch.enable_grad():
        for model in (ours, eager):
            model.train()(tokens, labels=tokens).loss.backward()
    found, expected = (model.get_input_embeddings().weight.grad for model in (ours, eager))
    assert error(found, expected.double()) < 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "how",
    [*["jit.trace"] * HAS_TORCHSCRIPT, "vmap", "compiled with checkpoints", "compiled layers"],
)
def test_such_a_mask_does_not_hinder_torchs_transforms(how):
    torch.compiler.reset()
    (ours, eager), tokens = tiny_pair("llama", "cpu"), torch.randint(5, 90, (2, 24))

    def run(tokens):
        return ours(tokens, use_cache=False).logits

    if how == "jit.trace":
        ours.requires_grad_(False)
        found = torch.jit.trace(run, tokens.flip(1), check_trace=False)(tokens)
    elif how == "vmap":
        found = torch.vmap(lambda row: ours(row[None]).logits[0])(tokens)
    elif how == "compiled layers":
        for layer in ours.model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        found = run(tokens)
    else:
        ours.train().gradient_checkpointing_enable({"use_reentrant": False})
        with torch.enable_grad():
            found = torch.compile(run, backend="aot_eager")(tokens)
            found.sum().backward()
    assert error(found, eager(tokens).logits.double()) < 1e-4


def test_generation_with_a_compiled_step(device, monkeypatch):
    """There the masks are made outside the graph."""
    torch.compiler.reset()
    ours, eager = tiny_pair("gemma2", device)
    monkeypatch.setattr(masks, "_additive", None)
    monkeypatch.setattr(masks.conventions, "_traits", lambda _: collections.defaultdict(bool))
    if device == "cpu":  # On a GPU, `generate` compiles its steps, with CUDA graphs.
        ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    tokens = torch.randint(5, 90, (2, 12), device=device)
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "do_sample": False,
    }
    options |= {
        "cache_implementation": "static",
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, expected = (
        torch.stack(model.generate(tokens, **options, disable_compile=model is eager).logits)
        for model in (ours, eager)
    )
    assert error(found, expected.double()) < 1e-4


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_every_layer_is_in_the_report(device, ours, model_type):
    model, _ = tiny_pair(model_type, device)
    with vk.override_sdpa() as report:
        model(torch.randint(5, 90, (2, 24), device=device))
    assert report.kernels == {ours: 2}


@pytest.mark.parametrize("how", ["one row", "two rows", "with a gradient"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_packed_documents_do_not_see_each_other(device, model_type, how):
    ours, eager = tiny_pair(model_type, device)
    lengths, rows = [13, 7, 1, 19], 2 if how == "two rows" else 1
    documents = [torch.randint(5, 90, (1, n), device=device) for n in lengths]
    starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])
    with torch.set_grad_enabled(how == "with a gradient"):
        found = ours(
            torch.cat(documents, 1).view(rows, -1),
            position_ids=positions.view(rows, -1),
            use_cache=True,  # With a cache, transformers does not look for documents itself.
            cu_seq_lens_q=starts,
            cu_seq_lens_k=starts,
        ).logits
    expected = torch.cat([eager(document).logits for document in documents], 1)
    assert error(found.view(expected.shape), expected.double()) < 1e-4


@pytest.mark.parametrize("gradient", [False, True])
def test_documents_with_more_keys_than_queries(device, gradient):
    q, k, v = (torch.randn(1, 2, n, 16, device=device) for n in (8, 30, 30))
    offsets = [0, 3, 8], [0, 20, 30]
    queries, keys = (torch.tensor(each, device=device) for each in offsets)
    attend = transformers.AttentionInterface()["vortex"]
    with torch.set_grad_enabled(gradient):
        out, _ = attend(
            None,
            q.requires_grad_(),
            k,
            v,
            None,
            sliding_window=6,
            cu_seq_lens_q=queries,
            cu_seq_lens_k=keys,
        )
    parts = zip(q.split([3, 5], 2), k.split([20, 10], 2), v.split([20, 10], 2), strict=True)
    expected = torch.cat([exact(*part, causal=True, window=(5, 0))[0] for part in parts], 2)
    assert error(out.transpose(1, 2), expected) < 1e-4
    with pytest.raises(vk.UnsupportedInput, match="cu_seq_lens_q and cu_seq_lens_k do not match"):
        attend(None, q, k, v, None, cu_seq_lens_q=queries)


def llava():
    model, eager = tiny_pair("llava", "cpu", vision_feature_layer=-1, image_token_index=1)
    tower = model.config.vision_config
    patches = (tower.image_size // tower.patch_size) ** 2
    return model, eager, patches, lambda: {"pixel_values": torch.randn(1, 3, 64, 64)}, (1,)


def qwen2_vl():
    """Each image has 16 patches, and so has each half of the text."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 200}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=1)
    eager, model = tiny.randomised(config), tiny.build(config, "vortex")
    model.load_state_dict(eager.state_dict())

    def image():
        grid = torch.tensor([[1, 4, 4]])
        return {"pixel_values": torch.randn(16, 1176), "image_grid_thw": grid}

    return model, eager, 4, image, (3, 1)


@pytest.mark.parametrize("spare", [4, 21])
@pytest.mark.parametrize("make", [llava, qwen2_vl])
def test_the_texts_offsets_do_not_reach_the_vision_tower(device, make, spare):
    """With 4 spare tokens, Qwen's packed text is just as long as an image."""
    ours, eager, patches, image, axes = make()
    length, samples = patches + spare, []
    for _ in range(2):
        tokens = torch.randint(5, 90, (1, length))
        tokens[0, 2 : 2 + patches] = ours.config.image_token_id
        positions = torch.arange(length).expand(*axes, -1)
        samples.append({"input_ids": tokens, "position_ids": positions, **image()})
    expected = torch.cat([eager(**sample).last_hidden_state for sample in samples], 1)
    packed = {
        name: torch.cat([sample[name] for sample in samples], -name.endswith("_ids")).to(device)
        for name in samples[0]
    }
    starts = torch.tensor([0, length, 2 * length], device=device).int()
    found = ours.to(device)(**packed, use_cache=True, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    assert error(found.last_hidden_state.cpu(), expected.double()) < 1e-3


@pytest.mark.parametrize("how", ["padded at its end", "static cache", "compiled"])
def test_offsets_hold_in_a_row_with_room_to_spare(how):
    ours, eager = tiny_pair("llama", "cpu")
    tokens, starts = torch.randint(5, 90, (1, 24)), torch.tensor([0, 10, 20])
    given = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": True}
    given["position_ids"] = torch.arange(24)[None] % 10
    if how == "static cache":
        given["past_key_values"] = transformers.StaticCache(ours.config, max_cache_len=40)
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if how == "compiled" else ours
    expected = eager(tokens[0, :20].view(2, 10)).logits.view(1, 20, -1)
    assert error(run(tokens, **given).logits[:, :20], expected.double()) < 1e-4


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"is 5\.3\.0, and this needs transformers 5\.4"):
        register()
