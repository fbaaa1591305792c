"""Checkpoints written here by the installed compressed-tensors, against its own decompression."""

import json
import shutil

import numpy as np
import pytest

from snugllm import LLM, SamplingParams
from snugllm.errors import ModelError
from tests.weights.decoding import (
    assert_ranks_hold_slices,
    choose_formats,
    edited,
    opened,
    read_weights,
    trace,
)

PROMPT = [1, 90, 333, 17, 260, 4, 41, 125]
DOWN = "model.layers.0.mlp.down_proj"
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
STATIC = {"num_bits": 8, "strategy": "tensor", "symmetric": False}
# A preset's name, or groups of targets, weights and activations.
SCHEMES = {
    **{name: name for name in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A8")},
    **{name: name for name in ("W4A16", "W4A16_ASYM", "W8A16")},
    "static W8A8": [(["Linear"], {**INT8, "strategy": "tensor"}, STATIC)],
    "asymmetric W8A8": [(["Linear"], {**INT8, "symmetric": False}, STATIC)],
    "asymmetric W8A16": [(["Linear"], {**INT4, "num_bits": 8, "symmetric": False}, None)],
    "asymmetric W4A16 by channel": [
        (["Linear"], {**INT8, "num_bits": 4, "symmetric": False}, None)
    ],
    "ordered W4A16": [(["Linear"], {**INT4, "actorder": "weight"}, None)],
    "mixed": [
        (["Linear"], INT4, None),
        (["re:.*mlp.*"], {**INT8, "type": "float"}, {**STATIC, "type": "float", "symmetric": True}),
        ([DOWN, "Embedding"], INT8, None),
    ],
}


def quantization_config(scheme):
    from compressed_tensors.quantization import QuantizationConfig

    if isinstance(scheme, str):
        groups = {scheme: ["Linear"]}
    else:
        keys = ("targets", "weights", "input_activations")
        groups = {f"group_{i}": dict(zip(keys, each, strict=True)) for i, each in enumerate(scheme)}
    return QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*k_proj"])


def calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams

    settings, (rows, columns) = module.quantization_scheme.weights, module.weight.shape
    bands, groups = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.reshape(bands, rows // bands, groups, columns // groups)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings)
    module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
    module.weight_zero_point.copy_(zeros.reshape(module.weight_scale.shape))
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(0.1)


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    """`written(scheme)` gives a folder, its decompressed weights, and transformers' logprobs."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import apply_quantization_config
    from safetensors.torch import save_file
    from transformers import LlamaForCausalLM

    source, made = tiny("llama", **SHAPE), {}

    @torch.no_grad()
    def write(name):
        folder = shutil.copytree(source, tmp_path_factory.mktemp("compressed") / "model")
        model, plain = (LlamaForCausalLM.from_pretrained(source) for _ in range(2))
        apply_quantization_config(model, quantization_config(SCHEMES[name]))
        for module in model.modules():
            if hasattr(module, "weight_scale"):
                calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {key: each.contiguous() for key, each in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
        compressor.update_config(folder)
        compressor.decompress_model(model)
        weights = {key: model.state_dict()[key] for key in plain.state_dict()}
        plain.load_state_dict(weights)
        logprobs = plain(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
        return folder, {key: each.numpy() for key, each in weights.items()}, logprobs.numpy()

    return lambda name: made.get(name) or made.setdefault(name, write(name))


@pytest.mark.parametrize("name", SCHEMES)
def test_weights_equal_the_library_s_bit_for_bit(written, name):
    folder, expected, _ = written(name)
    np.testing.assert_equal(read_weights(folder, dtype="float32"), expected)
    with opened(folder) as (_, reader):
        assert reader.formats == choose_formats(*trace(folder))
        floats = {key.split(".")[-2] for key, form in reader.formats.items() if not form.quantized}
    assert floats == {"lm_head", "k_proj"} | (set() if name == "mixed" else {"embed_tokens"})


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", SCHEMES)
def test_logprobs_match_transformers(written, name, backend):
    folder, _, expected = written(name)
    options = {"device": "cpu", "backend": backend, "max_logprobs": -1, "max_model_len": 32}
    with LLM(str(folder), dtype="float32", **options) as llm:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=-1)
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, params)
    found = [result.outputs[0].logprobs[0][token].logprob for token in range(len(expected))]
    # As a share of the logprobs' spread. Natively, 4-bit weights meet 8-bit activations.
    rounded = backend == "native" and ("W4" in name or name == "mixed")
    tolerance = 0.1 if rounded else 0.001
    np.testing.assert_allclose(found, expected, atol=tolerance * expected.std())


@pytest.mark.parametrize("name", SCHEMES)
def test_ranks_hold_slices(written, name):
    for size in (2, 3):
        assert_ranks_hold_slices(written(name)[0], size)


def test_ranks_split_on_group_boundaries(written):
    models = [trace(written("W4A16")[0], rank=rank, size=2)[0] for rank in range(2)]
    assert [len(model.weights[f"{DOWN}.weight"].columns) for model in models] == [256, 128]


def test_plain_fp8_stores_what_static_fp8_does(written, tmp_path):
    folder, expected, _ = written("FP8")
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    with edited(folder, tmp_path) as (config, tensors):
        config["quantization_config"] = settings | {"ignored_layers": ["lm_head", "k_proj"]}
        tensors["model.layers.0.self_attn.k_scale"] = tensors[f"{DOWN}.input_scale"]
        tensors[f"{DOWN}.weight_scale"] = ("F32", tensors[f"{DOWN}.weight_scale"][1].reshape(()))
    np.testing.assert_equal(read_weights(tmp_path, dtype="float32"), expected)


def test_the_older_name_of_the_config_is_read(written):
    folder, expected, _ = written("W8A8")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    overrides = {"quantization_config": None, "compression_config": settings}
    np.testing.assert_equal(read_weights(folder, dtype="float32", hf_overrides=overrides), expected)


def test_codes_without_their_scale_are_not_taken_for_floats(written, tmp_path):
    with edited(written("W8A8")[0], tmp_path) as (_, tensors):
        del tensors[f"{DOWN}.weight_scale"]
    with pytest.raises(ModelError, match=f"lacks tensor {DOWN}.weight_scale"):
        read_weights(tmp_path)
