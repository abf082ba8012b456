"""The variants of the attn-gym package: functions that were not written for us."""

import importlib

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.flex.variants import causal, check, check_gradients
from tests.ops.attention.oracle import random_qkv
from tests.ops.attention.problems import backward_steps, variant_of
from tests.support import DEVICES
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.planning import block_lists
from vortex_kernels.ops.attention.variants import functions

pytest.importorskip("attn_gym", reason="needs attn-gym, from the test extra")

TOKENS = 256


def gym(path, *arguments):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"attn_gym.{module}"), name)(*arguments)


def masks(device):
    def tensor(*values):
        return torch.tensor(values, device=device)

    def coin(*shape):
        return torch.rand(shape, device=device) < 0.1

    offsets = tensor(0, 40, 200, 256)
    return {
        "batchify.batchify_mask_mod": (causal, 100),
        "block_diffusion.generate_block_diffusion_mask": (128, 16),
        "dilated_sliding_window.generate_dilated_sliding_window": (60, 3),
        "document_mask.generate_doc_mask_mod": (causal, offsets),
        "document_mask.generate_packed_causal_doc_mask_mod": (offsets,),
        "flamingo.generate_vision_cross_attention_mask_mod": (tensor((0, 90), (90, 256)), 128),
        "global_sliding_window.generate_global_sliding_window": (20, coin(TOKENS)),
        "jetspec.generate_jetspec_tree_causal_mask_mod": (30, coin(TOKENS, TOKENS)),
        "jetspec.generate_jetspec_training_mask_mod": (30, 16),
        "natten.generate_natten": (16, 16, 5, 5),
        "natten.generate_tiled_natten": (16, 16, 5, 5, 4, 4),
        "natten.generate_morton_natten": (16, 16, 5, 5),
        "prefix_lm.generate_prefix_lm_mask": (70,),
        "shared_prefix.generate_shared_prefix_mask_mod": (offsets, tensor(0, 0, 0)),
        "sliding_window.generate_sliding_window": (50,),
        "sta.generate_sta_mask_mod_2d": ((12, 20), (12, 12), (4, 4), 10),
        "sta.generate_sta_mask_mod_3d": ((4, 8, 8), (2, 4, 4), (2, 2, 2)),
        "svg.generate_spatial_head_mask_mod": (16, 4, 60, 2, True, 32),
        "svg.generate_temporal_head_mask_mod": (16, 4, 60, 1),
        "vsa.generate_vsa_padding_mask_mod": (tensor(64, 10, 33, 64), 64),
    }


def scores(device):
    def whole(top, *shape):
        return torch.randint(top, (2, TOKENS, TOKENS, *shape), device=device)

    return {
        "activation.generate_activation_score_mod": (),
        "alibi.generate_alibi_bias": (4,),
        "graphormer.generate_graphormer_spatial_bias": (torch.randn(4, 7).to(device), whole(7)),
        "graphormer.generate_graphormer_edge_bias": (
            *(torch.randn(4, 2, 5).to(device), whole(5, 2), whole(3)),
        ),
        "sandwich.generate_sandwich_bias": (4, TOKENS, 128, device),
        "softcapping.generate_tanh_softcap": (3,),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", masks("cpu"))
@pytest.mark.halved
def test_masks(device, name):
    mask_mod = gym(f"masks.{name}", *masks(device)[name])
    block_mask = vk.create_block_mask(mask_mod, None, None, TOKENS, TOKENS, device, 64)
    theirs = torch.nn.attention.flex_attention.create_block_mask(
        mask_mod, None, None, TOKENS, TOKENS, device, 64
    )
    assert torch.equal(block_mask.to_dense(), theirs.to_dense())
    assert torch.equal(block_mask.full_kv_num_blocks, theirs.full_kv_num_blocks)
    check(*random_qkv(device, queries=TOKENS), None, block_mask)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", scores("cpu"))
def test_scores(device, name):
    score_mod, qkv = gym(f"mods.{name}", *scores(device)[name]), random_qkv(device, queries=TOKENS)
    check(*qkv, score_mod)
    check_gradients(qkv, lambda: score_mod)


def test_they_all_compile_with_no_gpu():
    """Side by side in one function of each kind, which takes far less time than one by one."""
    mask_mods = [gym(f"masks.{name}", *given) for name, given in masks("cpu").items()]
    text, _ = functions.program_of(
        None, torch.nn.attention.flex_attention.or_masks(*mask_mods), torch.empty(0)
    )
    shipped.bind(*block_lists.steps_of(text, 128, 128), torch.device("cpu"))
    score_mods = [gym(f"mods.{name}", *given) for name, given in scores("cpu").items()]
    added = variant_of(lambda *given: sum(each(*given) for each in score_mods), learned=(0,))
    steps, views = backward_steps("gpt2", variant=added)
    shipped.bind(steps, views.results, torch.device("cpu"))


def test_a_long_reduction_is_refused():
    rope = torch.randn(2, 4, TOKENS, 64)
    with pytest.raises(vk.UnsupportedInput, match=r"(?s)vector of up to 16.*torch\.dot"):
        vk.flex_source(gym("mods.latent_attention.generate_mla_rope_score_mod", rope, rope, 1))
