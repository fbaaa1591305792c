"""SmolLM3, Phi-3, Ministral 3 and Gemma 4 against transformers, on both backends."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from snugllm import SamplingParams
from snugllm.errors import RequestError
from tests.models.oracle import assert_agrees, engine, greedy, reference_logprobs, reference_model
from tests.models.samples import picture

TOKENS = np.random.default_rng(0).integers(7, 512, 110).tolist()
LARGE_GEMMA = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
}
CASES = {
    "smollm3": ("smollm3", {}),
    "smollm3-window": (
        "smollm3",
        {
            "no_rope_layers": None,
            "no_rope_layer_interval": 3,
            "use_sliding_window": True,
            "sliding_window": 9,
        },
    ),
    "phi3": ("phi3", {}),
    "phi3-short": ("phi3", {"original_max_position_embeddings": 256}),
    "phi3-window": (
        "phi3",
        {"rope_scaling": None, "sliding_window": 23, "partial_rotary_factor": 1.0},
    ),
    "ministral3": ("ministral3", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4-experts": ("gemma4_moe", {}),
    "gemma4-large": ("gemma4_text", LARGE_GEMMA),
}


def run(folder, **arguments):
    with engine(folder, **arguments) as llm:
        return greedy(llm, {"prompt_token_ids": TOKENS}, prompt_logprobs=3)


def check_layouts(folder, model, target, **saving):
    output = run(folder)
    expected = reference_logprobs(model, output)
    assert_agrees(output, expected)
    assert_agrees(run(folder, backend="torch"), expected)
    model.save_pretrained(target, **saving)
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, target)
    assert_agrees(run(target), expected)


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers_in_both_layouts(tiny, tmp_path, case):
    family, overrides = CASES[case]
    folder = tiny(family, **overrides)
    check_layouts(folder, reference_model(folder), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "original_format"),
    [
        ("mistral3", {}, True),
        ("mistral3", {}, False),
        ("mistral3", {"text_config": {"model_type": "mistral", "sliding_window": None}}, True),
        ("gemma4", {}, True),
        (
            "gemma4",
            {
                "architectures": ["Gemma4UnifiedForConditionalGeneration"],
                "model_type": "gemma4_unified",
                "text_config": {**LARGE_GEMMA, "model_type": "gemma4_unified_text"},
            },
            True,
        ),
    ],
)
def test_the_text_side_runs_without_its_towers(tiny, tmp_path, family, changes, original_format):
    folder = tiny(family, **changes)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not [name for name in report["missing_keys"] if "language_model" in name]
    check_layouts(folder, model.eval(), tmp_path, save_original_format=original_format)


def test_media_for_a_tower_that_we_lack_is_refused_by_name(tiny):
    with (
        engine(tiny("mistral3")) as llm,
        pytest.raises(RequestError, match=r"text side.*has image"),
    ):
        llm.generate({"prompt": "See", "multi_modal_data": {"image": picture(30, 30)}})


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smollm3", {"no_rope_layers": [1, 1, 1]}),
        ("phi3", {"original_max_position_embeddings": 128}),
        ("gemma4_text", {"final_logit_softcapping": 6.1}),
        ("gemma4_text", {"sliding_window": 25}),
    ],
)
def test_the_comparison_notices_a_small_error(tiny, family, change):
    output = run(tiny(family), hf_overrides=change)
    with pytest.raises(AssertionError):
        assert_agrees(output, reference_logprobs(reference_model(tiny(family)), output))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_longrope_changes_its_factors_as_an_answer_passes_the_threshold(tiny, backend, monkeypatch):
    """Each token is that of a pass over all before it, whatever the cache holds from others."""
    monkeypatch.setattr("snugllm.backends.torch.backend.TorchBackend.overlaps", True)
    model = reference_model(tiny("phi3"))
    with engine(tiny("phi3"), backend=backend) as llm:
        for length in (61, 70, 40, 64):
            output = greedy(llm, {"prompt_token_ids": TOKENS[:length]})
            ids = torch.tensor([[*TOKENS[:length], *output.outputs[0].token_ids]])
            with torch.no_grad():
                passes = (
                    model(ids[:, :end], use_cache=False) for end in range(length, ids.shape[1])
                )
                rows = torch.stack([each.logits[0, -1] for each in passes])
            assert_agrees(output, rows.log_softmax(-1).numpy())


def test_shared_caches_give_the_same_bits_batched_chunked_and_preempted(tiny):
    prompts = [
        {"prompt_token_ids": TOKENS[start:end]} for start, end in ((0, 70), (3, 9), (20, 75))
    ]
    params = SamplingParams(
        temperature=0, max_tokens=30, logprobs=2, prompt_logprobs=1, ignore_eos=True
    )

    def logprobs(**sizes):
        with engine(tiny("gemma4_text"), max_model_len=112, **sizes) as llm:
            outputs = llm.generate(prompts, params, use_tqdm=False)
            (preempted,) = [each.value for each in llm.get_metrics() if "preempt" in each.name]
        return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs], preempted

    alone, _ = logprobs(max_num_seqs=1, max_num_batched_tokens=112)
    crowded, preempted = logprobs(
        max_num_seqs=3, max_num_batched_tokens=17, num_gpu_blocks_override=10
    )
    assert preempted > 0
    assert crowded == alone


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ministral_s_fp8_files(tiny, tmp_path, backend):
    exact, packed = (shutil.copytree(tiny("mistral3"), tmp_path / name) for name in "ab")
    floats, stored = load_file(exact / "model.safetensors"), {}
    for name, weight in floats.items():
        stored[name] = weight.clone()
        if name.endswith("_proj.weight"):
            scale = (weight.abs().max() / 448).bfloat16()
            stored[name] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            stored[name.replace("weight", "activation_scale")] = torch.tensor(0.02).bfloat16()
            weight.copy_(stored[name].float() * scale.float())
    save_file(floats, exact / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    (packed / "config.json").write_text(json.dumps(config))
    output = run(packed, backend=backend)
    model = transformers.AutoModelForImageTextToText.from_pretrained(exact, dtype=torch.float32)
    assert_agrees(output, reference_logprobs(model.eval(), output))


def prompt_scores(folder, **arguments):
    rows = run(folder, **arguments).prompt_logprobs[1:]
    return np.array([row[token].logprob for token, row in zip(TOKENS[1:], rows, strict=True)])


def test_fused_tensors_quantize_as_their_parts_do(tiny):
    fused = tiny("phi3", rope_scaling=None, partial_rotary_factor=1.0)
    apart = tiny("llama", intermediate_size=104)
    found, expected = (prompt_scores(each, quantization="int8") for each in (fused, apart))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("method", "tolerance"), [("int8", 0.06), ("int4", 0.7)])
def test_gemma_4_quantizes(tiny, method, tolerance):
    folder = tiny("gemma4_text")
    error = prompt_scores(folder, quantization=method) - prompt_scores(folder)
    assert 0 < np.abs(error).mean() < tolerance
