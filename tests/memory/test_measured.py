"""The plan against the kernel's own count, each case in a fresh process."""

import os
from pathlib import Path

import pytest

from benches.memory_workloads import measure
from tests.memory import lifecycle
from tests.memory.machines import GIB, MIB

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Little arithmetic for each byte of KV cache (32 KiB a token), so that it fills quickly.
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
}
DUMMY = {"load_format": "dummy", "device": "cpu", "num_threads": 1, "hf_overrides": WIDE}


@pytest.fixture(autouse=True)
def children_find_the_repository(monkeypatch):
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", {"memory_budget": "200MiB", "max_model_len": 512}),
        ("mistral", {"kv_cache_memory_bytes": "64MiB", "kv_cache_dtype": "int8"}),
        ("qwen3", {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 6}),
        ("granite", {"quantization": "int4", "memory_budget": "128MiB"}),
    ],
)
def test_a_filled_engine_peaks_just_under_its_plan(tiny, family, arguments):
    result = measure("fill", tiny(family), **DUMMY, **arguments)
    planned = result["plan"]["peak_bytes"]
    assert 0.9 * planned <= result["peak_rss_bytes"] <= planned
    assert result["usage"]["weights_bytes"] == pytest.approx(result["plan"]["weights_bytes"], 0.01)
    assert result["usage"]["kv_cache_bytes"] <= result["plan"]["kv_cache_bytes"]


def test_a_filled_hybrid_peaks_just_under_its_plan(tiny):
    heads = {"linear_num_value_heads": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"layer_types": ["linear_attention", "full_attention"] * 4}
    arguments = DUMMY | {"hf_overrides": WIDE | heads | layers, "memory_budget": "240MiB"}
    result = measure("fill", tiny("qwen3_5_text"), **arguments, max_model_len=512)
    plan = result["plan"]
    assert plan["state_slots"] * plan["state_bytes_per_slot"] > plan["peak_bytes"] / 5
    assert 0.9 * plan["peak_bytes"] <= result["peak_rss_bytes"] <= plan["peak_bytes"]


def test_long_prompt_logprobs_over_a_large_vocabulary_keep_to_the_budget(tiny):
    overrides = {
        "vocab_size": 150_000,
        "max_position_embeddings": 4100,
        "tie_word_embeddings": True,
    }
    result = measure(
        "fill",
        tiny("qwen2"),
        **DUMMY | {"hf_overrides": overrides},
        memory_budget="110MiB",
        max_model_len=4100,
        max_num_seqs=2,
    )
    assert result["longest_prompt"] >= 4090
    assert result["peak_rss_bytes"] <= 110 * MIB


def test_a_budget_changes_no_answer(tiny):
    work = {"count": 32, "length": 64, "max_tokens": 32}
    free = measure("batch", tiny(), options=work, **DUMMY)
    tight = measure("batch", tiny(), options=work, memory_budget="110MiB", **DUMMY)
    assert tight["peak_rss_bytes"] <= 110 * MIB < free["peak_rss_bytes"]
    assert free["usage"]["kv_cache_bytes"] > 3 * tight["plan"]["kv_cache_bytes"]
    assert tight["preemptions"] > 0
    assert tight["outputs"] == free["outputs"]


def test_a_real_model_takes_what_it_uses_and_gives_it_back():
    result = measure("give_back", SMOL, device="cpu", options={"count": 12, "length": 128})
    rss, plan = result["rss"], result["plan"]
    assert plan["kv_cache_bytes"] > GIB
    assert result["usage"]["kv_cache_bytes"] < 16 * MIB
    assert rss["one_request"] < rss["loaded"] + 16 * MIB
    assert rss["burst"] > rss["one_request"] + 33 * MIB
    assert rss["reset_prefix_cache"] < rss["one_request"] + 8 * MIB
    assert rss["sleep"] < rss["reset_prefix_cache"] - 0.99 * plan["weights_bytes"]
    assert rss["close"] < rss["imported"] + 24 * MIB
    assert result["answers"][0] == result["answers"][1]
    assert result["peak_rss_bytes"] <= plan["runtime_bytes"] + plan["weights_bytes"] + 64 * MIB


def test_an_idle_engine_gives_back_its_prefix_cache(tiny):
    result = measure(
        "idle", tiny(), script=lifecycle.__file__, prefix_cache_idle_seconds=1.5, **DUMMY
    )
    assert result["busy"] > result["before"] + 16 * MIB
    assert result["after"] <= result["before"] + 8 * MIB


def test_closing_or_deleting_returns_memory_threads_and_descriptors(tiny):
    result = measure(
        "many_engines", tiny(), script=lifecycle.__file__, **DUMMY | {"num_threads": 2}
    )
    first, *later = result["stages"]
    for stage in later:
        assert (stage["threads"], stage["fds"]) == (result["threads"], first["fds"])
        assert stage["rss"] < first["rss"] + 10 * MIB


def test_ten_times_the_requests_cost_only_their_tokens(tiny):
    work = {"calls": [{"count": count, "length": 16} for count in (500, 5000)]}
    result = measure("growth", tiny(), options=work, device="cpu", kv_cache_memory_bytes=MIB)
    few, many = result["peaks"]
    assert many - few < 4500 * (2048 + 16 * 64)


def test_ten_times_the_length_costs_only_its_tokens(tiny):
    model = tiny("llama", max_position_embeddings=8192)
    work = {"calls": [{"length": 600}, {"length": 6000}]}
    result = measure("growth", model, options=work, device="cpu")
    short, long = result["peaks"]
    assert long - short < 6000 * (result["plan"]["kv_bytes_per_token"] + 128) + 2 * MIB
