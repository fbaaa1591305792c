"""Checkpoints as training tools leave them: a head that is no longer tied, and wrappers' names."""

import numpy as np
import pytest

from snugllm import plan
from snugllm.cli import main
from snugllm.errors import ConfigError, ModelError
from tests.models.oracle import assert_agrees, engine, greedy, reference_logprobs, reference_model
from tests.weights.decoding import edited

PROMPT = {"prompt_token_ids": list(range(7, 40))}
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def answer(folder, **arguments):
    with engine(folder, **arguments) as llm:
        output = greedy(llm, PROMPT)
        return output.outputs[0].logprobs, llm.memory_plan.weights_bytes


def test_a_trained_head_is_used_and_planned_for(tiny, tmp_path):
    folder, saved = tmp_path / "model", tmp_path / "saved"
    folder.mkdir()
    with edited(tiny("llama"), folder) as (config, _):
        config["tie_word_embeddings"] = True
    with engine(folder) as llm:
        output = greedy(llm, PROMPT)
    assert_agrees(output, reference_logprobs(reference_model(folder), output))
    expected = answer(tiny("llama"))
    assert answer(folder) == expected
    assert answer(folder, tensor_parallel_size=2) == answer(tiny("llama"), tensor_parallel_size=2)
    main(["shard", str(folder), "--output", str(saved), "--dtype", "float32"])
    assert answer(saved) == expected


def test_a_head_that_does_not_fit_is_refused_before_loading(tiny, tmp_path):
    with edited(tiny("llama", vocab_size=200_000), tmp_path) as (config, _):
        config["tie_word_embeddings"] = True
    sizes = {
        "dtype": "float32",
        "device": "cpu",
        "max_model_len": 64,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 64,
    }
    budget = plan(str(tmp_path), **sizes).peak_bytes + (20 << 20)
    with pytest.raises(ConfigError, match="does not fit"):
        engine(tmp_path, memory_budget=budget, weight_paging="none", **sizes)
    with engine(tmp_path, memory_budget=budget, **sizes) as llm:
        assert llm.memory_plan.paged_bytes and llm.memory_plan.peak_bytes <= budget


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "smolvlm", "mistral3", "gemma4"])
def test_a_head_that_differs_in_one_number_unties_any_family(tiny, tmp_path, family):
    sizes = []
    for change in (0, 1):
        with edited(tiny(family), tmp_path) as (config, tensors):
            config["tie_word_embeddings"] = True
            config.get("text_config", {})["tie_word_embeddings"] = True
            (table,) = (v[1] for k, v in tensors.items() if k.endswith("embed_tokens.weight"))
            tensors[HEAD] = ("F32", table.copy())
            tensors[HEAD][1][-1, -1] += change
        sizes.append(answer(tmp_path)[1])
    assert sizes[1] - sizes[0] == table.nbytes


@pytest.mark.parametrize(
    "rename",
    [
        "module.{}".format,
        "_orig_mod.module.{}".format,
        "base_model.model.{}".format,
        "model.{}".format,
        "student.net.{}".format,
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("_proj.", "_proj.base_layer."),
        lambda name: name.replace(".mlp", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp"),
    ],
)
def test_wrappers_names_are_dropped(tiny, tmp_path, rename):
    with edited(tiny("llama"), tmp_path) as (config, tensors):
        config["architectures"] = ["FSDPLlamaForCausalLM"]
        for name in list(tensors):
            tensors[f"!{name}"] = tensors.pop(name)
        for name in list(tensors):
            tensors[rename(name[1:])] = tensors.pop(name)
    assert answer(tmp_path) == answer(tiny("llama"))


def test_an_adapter_that_was_never_merged_is_still_refused(tiny, tmp_path):
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        up = "model.layers.0.mlp.up_proj"
        tensors[f"{up}.base_layer.weight"] = tensors.pop(f"{up}.weight")
        tensors[f"{up}.lora_A.default.weight"] = ("F32", np.ones((2, 64), np.float32))
    with pytest.raises(ModelError, match=r"unexpected tensor .*lora_A"):
        answer(tmp_path)
