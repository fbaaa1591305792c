"""InternVL2's published layout, which transformers does not read by itself."""

import json
import re

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

from tests.models.oracle import assert_agrees, engine, greedy, reference_logprobs
from tests.models.samples import picture

NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE = 4, 2, 16
RENAMES = {
    r"^language_model\.model": "model.language_model",
    r"^language_model\.(output|lm_head)": "lm_head",
    "tok_embeddings": "embed_tokens",
    r"attention\.wo": "self_attn.o_proj",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "^vision_model": "model.vision_tower",
    r"encoder\.layers": "encoder.layer",
    "class_embedding": "cls_token",
    "position_embedding": "position_embeddings",
    "patch_embedding": "patch_embeddings.projection",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.ls(\d)": r".lambda_\1",
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"^mlp1\.0": "model.multi_modal_projector.layer_norm",
    r"^mlp1\.1": "model.multi_modal_projector.linear_1",
    r"^mlp1\.3": "model.multi_modal_projector.linear_2",
}


def converted(name, tensor):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    if "attn.qkv" in name:
        names = [name.replace("attn.qkv", f"attention.{each}_proj") for each in "qkv"]
        return zip(names, tensor.chunk(3), strict=True)
    if "attention.wqkv" in name:
        groups = tensor.view(NUM_KV_HEADS, -1, HEAD_SIZE, tensor.shape[1])
        parts = [part.flatten(0, -2) for part in (groups[:, :-2], groups[:, -2], groups[:, -1])]
        names = [name.replace("attention.wqkv", f"self_attn.{each}_proj") for each in "qkv"]
        return zip(names, parts, strict=True)
    return [(name, tensor)]


def as_transformers_model(folder):
    published = json.loads((folder / "config.json").read_text())
    vision = {**published["vision_config"], "model_type": "internvl_vision", "attention_bias": True}
    text = published["llm_config"]
    config = transformers.InternVLConfig(
        vision_config=vision,
        text_config={**text, "model_type": text["model_type"].replace("internlm2", "llama")},
        image_token_id=511,
        tie_word_embeddings=False,
    )
    model = transformers.InternVLForConditionalGeneration(config)
    tensors = load_file(folder / "model.safetensors")
    model.load_state_dict(dict(each for item in tensors.items() for each in converted(*item)))
    return model.eval()


@pytest.mark.parametrize("decoder", ["internlm2", "qwen2", "llama"])
def test_images_match_the_internvl_classes_of_transformers(tiny, decoder):
    folder = tiny("internvl", llm_config={"model_type": decoder})
    images = [picture(200, 190), picture(50, 45)]
    prompt = {"prompt": "Compare <image>\nand <image>", "multi_modal_data": {"image": images}}
    with engine(folder, mm_processor_kwargs={"max_dynamic_patch": 4}) as llm:
        output = greedy(llm, prompt, prompt_logprobs=3)

    encode = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode
    first, second = ([509, *[511] * 16 * tiles, 510] for tiles in (5, 1))
    ids = [1, *encode("Compare "), *first, *encode("\nand "), *second]
    assert list(output.prompt_token_ids) == ids
    pixels = transformers.GotOcr2ImageProcessorPil(
        size={"height": 64, "width": 64},
        image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
    )(images, crop_to_patches=True, max_patches=4, return_tensors="pt")["pixel_values"]
    model = as_transformers_model(folder)
    assert_agrees(output, reference_logprobs(model, output, pixel_values=pixels))


def internlm2_logprobs(tensors, ids):
    """The decoder from its description, one head at a time, sharing no code with anything else."""

    def weight(name):
        return tensors[f"language_model.{name}.weight"].double()

    def norm(x, name):
        return x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * weight(name)

    def rotated(x):
        half = HEAD_SIZE // 2
        angles = torch.arange(len(x))[:, None] * 1e4 ** -(torch.arange(half).double() / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), 1)

    x = weight("model.tok_embeddings")[ids]
    future = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    for at in ("model.layers.0", "model.layers.1"):
        fused, heads = norm(x, f"{at}.attention_norm") @ weight(f"{at}.attention.wqkv").T, []
        for group in fused.chunk(NUM_KV_HEADS, 1):
            *queries, keys, values = group.split(HEAD_SIZE, 1)
            for query in queries:
                scores = rotated(query) @ rotated(keys).T / HEAD_SIZE**0.5 + future
                heads.append(scores.softmax(1) @ values)
        x = x + torch.cat(heads, 1) @ weight(f"{at}.attention.wo").T
        w1, w2, w3 = (weight(f"{at}.feed_forward.w{number}").T for number in (1, 2, 3))
        inner = norm(x, f"{at}.ffn_norm")
        x = x + (torch.nn.functional.silu(inner @ w1) * (inner @ w3)) @ w2
    return (norm(x, "model.norm") @ weight("output").T).log_softmax(1).numpy()


def test_the_decoder_matches_an_independent_internlm2(tiny):
    ids = np.random.default_rng(0).integers(5, 500, 70).tolist()
    with engine(tiny("internvl"), limit_mm_per_prompt={"image": 0}) as llm:
        output = greedy(llm, {"prompt_token_ids": ids}, prompt_logprobs=3)
    tensors = load_file(tiny("internvl") / "model.safetensors")
    assert_agrees(output, internlm2_logprobs(tensors, [*ids, *output.outputs[0].token_ids][:-1]))
