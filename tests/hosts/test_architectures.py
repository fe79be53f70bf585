"""Roles and layouts on real architectures, built small from their configs."""

import re

import pytest
import torch
from torch import nn

import optzero

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::optzero.ChainWarning")]

TEXT = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
IMAGE = {"image_size": 8, "patch_size": 2}
VIT = {k: v for k, v in TEXT.items() if "token" not in k and k != "vocab_size"} | IMAGE
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
SWIN = IMAGE | {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
WHISPER = {k: v for k, v in TEXT.items() if "token" in k or k == "vocab_size"} | {"d_model": 16}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
WAV2VEC2 = TEXT | {"conv_dim": [8] * 3, "conv_stride": [2] * 3, "conv_kernel": [3] * 3}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

# For each: its settings, and a pattern for the matrices that are not hidden.
MODELS = {
    "LlamaForCausalLM": (LLAMA, "embed_tokens|lm_head"),
    "Qwen2ForCausalLM": (LLAMA | {"tie_word_embeddings": True}, "embed_tokens"),
    "LlamaModel": (LLAMA, "embed_tokens"),
    "LlamaForSequenceClassification": (LLAMA, "embed_tokens|score"),
    "GPT2LMHeadModel": (TEXT, "wte|wpe"),
    "GPTNeoXForCausalLM": (TEXT, "embed_in|embed_out|lm_head"),
    "BertForMaskedLM": (TEXT, "embeddings"),
    "BertForSequenceClassification": (TEXT, "embeddings|classifier"),
    "T5ForConditionalGeneration": (T5, "shared|relative_attention_bias|lm_head"),
    "MixtralForCausalLM": (LLAMA | {"num_local_experts": 4}, "embed_tokens|lm_head"),
    "GptOssForCausalLM": (LLAMA | {"num_local_experts": 4}, "embed_tokens|lm_head|_bias"),
    "ViTForImageClassification": (VIT, "cls_token|position_embeddings|classifier"),
    "DeiTForImageClassificationWithTeacher": (VIT, "_token|position_embeddings|classifier"),
    "SwinForImageClassification": (SWIN, "bias_table|classifier"),
    "BertForPreTraining": (TEXT, "embeddings|seq_relationship"),
    "MambaForCausalLM": (TEXT | {"time_step_rank": 2}, "embeddings|A_log|conv1d|lm_head"),
    "WhisperForConditionalGeneration": (WHISPER, "embed_"),
    "Wav2Vec2ForCTC": (WAV2VEC2, "original0|lm_head"),
    "ResNetForImageClassification": (STAGES | {"layer_type": "basic"}, "classifier"),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, "dwconv|classifier"),
}


def made(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**MODELS[name][0] | settings))


def under_muon(optimizer):
    return {p for p, own in optimizer.state.items() if any("NAG" in key for key in own)}


def assert_routed(model, not_hidden):
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    expected = {p for name, p in params.items() if p.ndim > 1 and not re.search(not_hidden, name)}
    by_axes = [
        {"params": [p for p in params.values() if (p.ndim > 1) == is_matrix]}
        for is_matrix in (1, 0)
    ]
    for passed in (model, model.parameters(), params.items(), by_axes):
        assert under_muon(optzero.build(passed, preset="muon")) == expected
    alone = [under_muon(optzero.build([param], preset="muon")) for param in params.values()]
    assert expected and set().union(*alone) == expected


@pytest.mark.parametrize("name", MODELS)
def test_hidden_matrices_and_no_others_get_muon(name):
    assert_routed(made(name), MODELS[name][1])


def test_a_vision_transformer_as_timm_names_it():
    model = nn.Module()
    for name, tokens in {"cls_token": 1, "reg_token": 4, "pos_embed": 9}.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(1, tokens, 8)))
    model.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, 8, 2)})
    model.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))
    model.head = nn.ModuleDict({"norm": nn.LayerNorm([8, 3, 3]), "fc": nn.Linear(8, 5)})
    assert_routed(model, "_token|pos_embed|head")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("LlamaForCausalLM", {"target_modules": ["down_proj"], "use_dora": True}),
        ("Qwen2ForCausalLM", {"target_modules": "all-linear"}),
        ("LlamaForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("GPT2LMHeadModel", {"fan_in_fan_out": True}),
    ],
)
def test_an_adapter_has_the_role_of_what_it_adapts(name, settings):
    from peft import LoraConfig, get_peft_model

    assert_routed(get_peft_model(made(name), LoraConfig(r=2, **settings)), MODELS[name][1])


@pytest.mark.parametrize(
    ("name", "weight", "transposed"),
    [
        ("GPT2LMHeadModel", "transformer.h.0.mlp.c_fc.weight", True),
        ("MixtralForCausalLM", "model.layers.0.mlp.experts.gate_up_proj", False),
        ("GptOssForCausalLM", "model.layers.0.mlp.experts.gate_up_proj", True),
    ],
)
def test_each_matrix_gets_the_polar_factor_scaled_by_outputs_over_inputs(name, weight, transposed):
    model = made(name).double()
    param = model.get_parameter(weight)
    param.grad, before = torch.randn_like(param), param.detach().clone()
    optzero.build([param], chain=[{"Orthogonalize": "svd"}], lr=1).step()
    left, _, right = torch.linalg.svd(param.grad, full_matrices=False)
    outputs = param.shape[-1 if transposed else -2]
    torch.testing.assert_close(before - param, left @ right * (outputs / 16) ** 0.5)


def decayed_rates(model):
    optimizer = optzero.build(model.parameters(), chain=[], lr=1, layer_decay=0.5)
    return {p: group["scheduled_lr"] for group in optimizer.param_groups for p in group["params"]}


@pytest.mark.parametrize("name", [n for n in MODELS if not re.match("Whisper|ResNet|ConvNext", n)])
def test_layer_decay_finds_the_blocks(name):
    model = made(name)
    rates = decayed_rates(model)
    blocks = 4 if name.startswith("T5") else 2
    for key, param in model.named_parameters():
        if numbers := re.findall(r"\.(?:layers?|h|blocks?)\.(\d)\.", key):
            index = int(numbers[0]) + 2 * ("decoder.b" in key)
            index = int(key.partition("blocks.")[2][0]) if "blocks." in key else index
            assert rates[param] == 0.5 ** (blocks - index), key
    ordered = [rates[param] for param in model.parameters()]
    assert ordered[0] == 0.5 ** (blocks + 1) and ordered[-1] == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Wav2Vec2ForCTC", {}),
        ("Wav2Vec2ForCTC", {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
        ("ResNetForImageClassification", {}),
        ("ConvNextForImageClassification", {}),
    ],
)
def test_decayed_rates_rise_in_the_order_in_which_layers_run(name, settings):
    model = made(name, **settings).eval()
    rates, met = decayed_rates(model), []
    for module in model.modules():
        if own := list(module.parameters(recurse=False)) * (not list(module.children())):
            module.register_forward_hook(lambda *_, own=own: met.append(rates[own[0]]))
    model(torch.randn(1, 64) if "Wav" in name else torch.randn(1, 3, 32, 32))
    assert met == sorted(met) and set(met) == {0.125, 0.25, 0.5, 1}
