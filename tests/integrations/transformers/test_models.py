"""attn_implementation="vortex" beside "sdpa" or "eager". Real weights come from the model hub."""

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error
from tests.support import thorough
from vortex_kernels.integrations.transformers import register
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.kernels import Kernel

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},  # sinks
}
TEXTS = ["The capital of France is", "Once upon a time, in a small town by the sea, there lived a"]


@pytest.fixture(autouse=True)
def registered():
    register()
    with torch.no_grad():
        yield


@pytest.fixture
def fastest_tiles(monkeypatch):
    """An eager model keeps one tile for all short prompts, and other tiles round otherwise."""
    monkeypatch.setattr(Kernel, "costs", Kernel.costs._replace(compile=0))


def pretrained(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError:
        pytest.skip(f"needs {name} from the model hub")


def decoder(name, device, dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(name, **SMALL | DECODERS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="vortex")
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("sinks"):
            weight.data.normal_(2, 1)
    return model.to(device, dtype).eval()


def both(model, work, other="eager"):
    results = []
    for implementation in ("vortex", other):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        results.append(work())
    return results


def prompts(device, padded):
    tokens = torch.randint(2, 300, (3, 70), device=device)
    shown = torch.ones_like(tokens)
    if padded:
        shown[1, :33], shown[2, :69] = 0, 0
    return {"input_ids": tokens * shown, "attention_mask": shown}


def assert_generates_the_same(model, inputs, other, tokens, **options):
    options |= {"max_new_tokens": tokens, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = both(model, lambda: model.generate(**inputs, **options), other)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits).double()) < 1e-4


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_logits(device, name, padded):
    model, inputs = decoder(name, device), prompts(device, padded)
    shown = inputs["attention_mask"].bool()
    ours, theirs = both(model, lambda: model(**inputs).logits[shown])
    assert error(ours, theirs.double()) < 1e-4
    model.bfloat16()
    rounded = both(model, lambda: model(**inputs).logits[shown])
    assert error(rounded[0], theirs.double()) < 1.5 * error(rounded[1], theirs.double())


@pytest.mark.parametrize("cache", ["dynamic", "static"], ids=lambda kind: f"{kind} cache")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_greedy_generation(device, name, padded, cache):
    model, inputs = decoder(name, device), prompts(device, padded)
    assert_generates_the_same(model, inputs, "eager", 12, cache_implementation=cache)


@pytest.mark.parametrize(("name", "option"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
def test_the_option_matters_in_these_models(name, option):
    """Otherwise the tests above could not see it dropped."""
    attend = transformers.AttentionInterface()["vortex"]
    model, inputs = decoder(name, "cpu"), prompts("cpu", False)
    expected = model(**inputs).logits
    transformers.AttentionInterface.register(
        "vortex", lambda *a, **k: attend(*a, **k | {option: None})
    )
    assert error(model(**inputs).logits, expected.double()) > 0.01


def test_a_position_bias(device):
    config = transformers.T5Config(vocab_size=300, d_model=128, d_ff=128, num_layers=1, num_heads=4)
    model, inputs = transformers.T5Model(config).to(device).eval(), prompts(device, True)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, -9:]

    def run(implementation):
        for module in model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = implementation
        return model(**inputs).last_hidden_state

    assert error(run("vortex"), run("eager").double()) < 1e-4


def test_a_window_with_no_mask(device, fastest_tiles):
    q, k, v = torch.randn(3, 2, 4, 70, 64, device=device).bfloat16()
    attend = transformers.AttentionInterface()["vortex"]
    out, _ = attend(torch.nn.Identity(), q, k, v, None, sliding_window=9)
    assert torch.equal(out.transpose(1, 2), vk.attention(q, k, v, window=(8, 0)))


def test_a_sink_for_each_query(device):
    q, k, v = torch.randn(3, 2, 4, 70, 64, device=device)
    sinks = 4 + torch.randn(2, 4, 70, 1, device=device)
    attend = transformers.AttentionInterface()["vortex"]
    out, _ = attend(None, q, k, v, None, is_causal=False, sinks=sinks)
    weights = torch.cat([q.double() @ k.double().mT / 8, sinks], -1).softmax(-1)[..., :-1]
    assert error(out.transpose(1, 2), weights @ v.double()) < 2e-5


def test_a_model_with_its_own_attention_is_refused():
    config = transformers.BloomConfig(vocab_size=300, n_layer=1)
    model = transformers.AutoModel.from_config(config, attn_implementation="vortex")
    with pytest.raises(vk.UnsupportedInput, match="BloomConfig does not use"):
        model(**prompts("cpu", False))


def test_gradients(device):
    model, inputs = decoder("gpt_oss", device).train(), prompts(device, False)
    weights = [weight for name, weight in model.named_parameters() if "self_attn" in name]

    def gradient():
        with torch.enable_grad():
            loss = model(**inputs, labels=inputs["input_ids"]).loss
            return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)])

    ours, theirs = both(model, gradient)
    assert error(ours, theirs.double()) < 1e-3


def test_a_compiled_model_is_one_graph(device, fastest_tiles):
    torch.compiler.reset()
    model, inputs = decoder("llama", device, torch.bfloat16), prompts(device, True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)


@pytest.mark.gpu
def test_200_padded_tokens_stay_on_a_handful_of_our_kernels(monkeypatch):
    if not torch.cuda.get_device_name().count("H100"):
        pytest.skip("other GPUs are measured first, and may prefer torch")
    kernels, real = set(), shipped.shipped_module
    monkeypatch.setattr(
        shipped, "shipped_module", lambda *a, **c: (kernels.add(str(c)), real(*a, **c))[1]
    )
    model = decoder("llama", "cuda", torch.bfloat16)
    inputs = {name: x.repeat(1, 6) for name, x in prompts("cuda", True).items()}
    with vk.override_sdpa() as report:
        model.generate(**inputs, max_new_tokens=200, do_sample=False)
    assert report.kernels == {"exact": 2 * 200}
    assert len(kernels) == 3  # For the prompt, for decoding, and the summary of a mask.


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", thorough("openai-community/gpt2")]
)
def test_real_decoders_on_the_cpu(name):
    tokenizer = pretrained(transformers.AutoTokenizer, name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    kind = transformers.AutoModelForCausalLM
    model = pretrained(kind, name, attn_implementation="vortex", dtype=torch.float32)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    shown = inputs["attention_mask"].bool()
    ours, theirs = both(model, lambda: model(**inputs).logits[shown], "sdpa")
    assert error(ours, theirs.double()) < 1e-4
    assert_generates_the_same(model, inputs, "sdpa", 8)
    alone = tokenizer(TEXTS[1], return_tensors="pt")
    assert_generates_the_same(model, alone, "sdpa", 8, cache_implementation="static")


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"]
)
def test_real_encoders(device, ours, name):
    model = pretrained(transformers.AutoModel, name, dtype=torch.float32).to(device)
    if "dinov2" in name:
        coarse = torch.randn(2, 3, 8, 8, device=device)
        inputs = {"pixel_values": torch.nn.functional.interpolate(coarse, 224, mode="bicubic")}
    else:
        tokenizer = pretrained(transformers.AutoTokenizer, name)
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    with vk.override_sdpa() as report:
        model.set_attn_implementation("vortex")
        out = model(**inputs).last_hidden_state
    assert report.kernels == {ours: model.config.num_hidden_layers}
    model.set_attn_implementation("sdpa")
    assert error(out, model(**inputs).last_hidden_state.double()) < 2e-4


def test_another_precision_under_another_name():
    register("vortex_int8", precision="int8")
    model, inputs = decoder("llama", "cpu"), prompts("cpu", False)
    exact, rounded = both(model, lambda: model(**inputs).logits, "vortex_int8")
    assert 0.001 < error(rounded, exact.double()) < 0.2


def test_refusals():
    with pytest.raises(vk.UnsupportedInput, match="name is 'my_flash'"):
        register("my_flash")
    attend, q = transformers.AttentionInterface()["vortex"], torch.randn(1, 2, 5, 8)
    with pytest.raises(vk.UnsupportedInput, match="passes block_indices"):
        attend(None, q, q, q, None, block_indices=q)
    with pytest.raises(vk.UnsupportedInput, match="indices has shape"):
        attend(None, q, q, q, None, indices=q)


def test_keys_that_were_chosen_across_documents_are_refused():
    attend, q = transformers.AttentionInterface()["vortex"], torch.randn(1, 2, 5, 8)
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 2, 5]))
    itself = torch.arange(5).view(1, 5, 1)
    torch.testing.assert_close(
        attend(None, q, q, q, None, indices=itself, **offsets)[0], q.transpose(1, 2)
    )
    with pytest.raises(vk.UnsupportedInput, match="across packed documents"):
        attend(None, q, q, q, None, indices=0 * itself, **offsets)


def test_dropout_with_a_softcap():
    attend, q = transformers.AttentionInterface()["vortex"], torch.randn(1, 2, 5, 8)
    torch.manual_seed(0)
    out, _ = attend(None, q, q, q, None, dropout=0.5, softcap=1.0)
    torch.manual_seed(0)
    expected = vk.attention(q, q, q, causal=True, dropout_p=0.5, softcap=1.0)
    assert torch.equal(out.transpose(1, 2), expected)


def test_generate_batch_runs_by_the_line_that_the_error_gives(device, ours):
    model, inputs = decoder("llama", device), [list(range(2, 40)), [7, 8, 9]]
    wanted = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    expected = [
        model.generate(torch.tensor([x], device=device), wanted)[0, len(x) :].tolist()
        for x in inputs
    ]
    with pytest.raises(vk.UnsupportedInput, match=r"^attn_impl.*override_sdpa\(all_threads=True"):
        model.generate_batch(inputs, wanted)

    config = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    has_the_option = hasattr(config, "auto_switch_to_flash")
    config.auto_switch_to_flash = False
    model.set_attn_implementation("sdpa" if has_the_option else "paged|sdpa")
    with vk.override_sdpa(all_threads=True) as report:
        results = model.generate_batch(inputs, wanted, continuous_batching_config=config)
    assert [x.generated_tokens for x in results.values()] == expected
    assert set(report.kernels) == {ours}
