"""Writes the checkpoints in this folder, each with its format's own library.

Those libraries cannot be installed beside the project's other dependencies, so their output is
kept. To write it again:

    pip install --no-deps --target /tmp/writers autoawq==0.2.9 auto-gptq==0.7.1 \
        compressed-tensors==0.10.2
    PYTHONPATH=/tmp/writers python tests/weights/published/write.py

expected.json holds a digest of each matrix as the library decodes it to float32, and the logprobs
that transformers computes from those matrices.
"""

import hashlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT = [1, 9, 33, 17, 60, 4, 41, 25]
GROUP = 32


def skip_package_init(*names):
    """The packages' own __init__ files need transformers 4. The modules used here do not."""
    for name in names:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def awq(layer):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    groups = layer.weight.T.reshape(-1, GROUP, layer.out_features)
    scales = ((groups.amax(1) - groups.amin(1)) / 14).half()
    zeros = (-groups.amin(1) / scales).ceil()
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales, zeros=zeros)
    decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict(), decoded.T


def gptq(bits, sym, desc_act):
    def quantize(layer):
        from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
        from auto_gptq.quantization import GPTQ

        width = layer.in_features
        solver = GPTQ(layer.half())
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(512, width) * (0.5 + torch.rand(width)), torch.empty(0))
        found = solver.fasterquant(group_size=GROUP, actorder=desc_act)
        packed = QuantLinear(bits, GROUP, width, layer.out_features, bias=True)
        packed.pack(layer, *found)
        tensors = packed.state_dict()
        return tensors, packed.float()(torch.eye(width)).T

    return quantize


def reordered_groups(layer):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    arguments, compressor = QuantizationArgs(**REORDERED), PackedQuantizationCompressor()
    order = torch.randperm(layer.in_features)
    scales = (
        layer.weight[:, order].reshape(layer.out_features, -1, GROUP).abs().amax(2) / 7
    ).half()
    g_idx = (order.argsort() // GROUP).int()
    tensors = compressor.compress_weight(layer.weight, scales, arguments, g_idx=g_idx)
    tensors |= {"weight_scale": scales, "weight_g_idx": g_idx}
    decoded = compressor.decompress_weight({**tensors, "weight_scale": scales.float()}, arguments)
    return tensors, decoded


def fp8_blocks(layer):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = SimpleNamespace(weight_block_size=(16, GROUP), scale_fmt="float")
    owner = SimpleNamespace(quantization_config=settings)
    tensors = Fp8Quantize(owner)._quantize_one("layer.weight", layer.weight)
    tensors = {name.removeprefix("layer."): each for name, each in tensors.items()}
    decoder = Fp8Dequantize(owner)
    return tensors, decoder._dequantize_one(
        tensors["weight"], tensors["weight_scale_inv"], output_dtype=torch.float32
    )


REORDERED = {
    "num_bits": 4,
    "type": "int",
    "symmetric": True,
    "strategy": "group",
    "group_size": GROUP,
    "actorder": "group",
}
GPTQ_SETTINGS = {"quant_method": "gptq", "group_size": GROUP}
CHECKPOINTS = {
    "awq": (
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
        | {"version": "gemm", "modules_to_not_convert": ["k_proj"]},
    ),
    "gptq-desc-act": (
        gptq(4, sym=False, desc_act=True),
        GPTQ_SETTINGS | {"bits": 4, "sym": False, "desc_act": True},
    ),
    "gptq-8bit": (
        gptq(8, sym=True, desc_act=False),
        GPTQ_SETTINGS | {"bits": 8, "sym": True, "desc_act": False},
    ),
    "compressed-tensors-actorder": (
        reordered_groups,
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
        | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": REORDERED}}},
    ),
    "fp8-block": (
        fp8_blocks,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, GROUP]},
    ),
}


@torch.no_grad()
def write(folder, quantize, settings):
    torch.manual_seed(0)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.12,
    )
    model = LlamaForCausalLM(config).half().float()
    tensors, digests = {name: each.half() for name, each in model.state_dict().items()}, {}
    for name, layer in model.model.named_modules(prefix="model"):
        skipped = name.endswith(tuple(settings.get("modules_to_not_convert", ())))
        if isinstance(layer, torch.nn.Linear) and not skipped:
            stored, decoded = quantize(layer)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in stored.items()}
            # Adding 0 makes every zero positive.
            layer.weight.data = decoded.contiguous() + 0.0
            digests[f"{name}.weight"] = hashlib.sha256(layer.weight.data.numpy()).hexdigest()[:16]
    logprobs = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    described = {**config.to_diff_dict(), "dtype": "float16", "quantization_config": settings}
    rounded = [round(each, 5) for each in logprobs.tolist()]
    expected = {"digests": digests, "prompt": PROMPT, "logprobs": rounded}
    for name, content in (("config.json", described), ("expected.json", expected)):
        (folder / name).write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    skip_package_init("awq", "awq.modules", "awq.modules.linear", "auto_gptq")
    skip_package_init("auto_gptq.nn_modules")
    # AutoGPTQ's solver waits for a GPU even when it runs on the CPU.
    torch.cuda.synchronize = lambda: None
    for name, (quantize, settings) in CHECKPOINTS.items():
        write(Path(__file__).parent / name, quantize, settings)
