"""What is refused, what is planned, and what the server shows."""

import shutil
from contextlib import closing

import pytest

import snugllm
from snugllm.cli import main
from snugllm.errors import ConfigError, ModelError
from tests.checkpoints.tokenizer import CHATML_TOKENS, write_tokenizer
from tests.server.servers import MODEL, ThreadServer, events_of


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"num_speculative_tokens": 3}, "neither a method nor"),
        ({"method": "eagle", "model": "x"}, "one of ngram, draft_model, mtp"),
        ({"method": "draft_model"}, "Name it under 'model'"),
        ({"method": "ngram", "quantization": "int4"}, "no key 'quantization' for ngram"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "at least 1"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "Swap them"),
        ({"method": "mtp"}, "needs a Qwen3.5 model"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tiny, config, words):
    with pytest.raises(ConfigError, match=words):
        snugllm.plan(tiny("llama"), speculative_config=config)


def test_unusable_drafts_are_refused(start, tiny, tmp_path):
    with pytest.raises(ConfigError, match=r"another vocabulary .* 640 tokens, not 512"):
        snugllm.plan(tiny("llama"), spec_model=tiny("llama", vocab_size=640))
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    write_tokenizer(tmp_path, [*CHATML_TOKENS, "<|shifts the rest|>"])
    with pytest.raises(ConfigError, match=r"another vocabulary .* its token 4 is"):
        start(spec_model=tmp_path)
    with pytest.raises(ConfigError, match="no recurrent state"):
        snugllm.plan(tiny("llama"), spec_model=tiny("lfm2"))
    with pytest.raises(ConfigError, match="single local rank"):
        snugllm.plan(tiny("llama"), spec_model=tiny("llama"), tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="Remove speculative_config"):
        snugllm.plan(tiny("whisper"), spec_method="ngram")
    with pytest.raises(ModelError, match=r"lacks .* mtp\.layers\.0.* no prediction head"):
        start(tiny("qwen3_5_text"), spec_method="mtp")
    with pytest.raises(ConfigError, match="Choose another draft"):
        snugllm.plan(tiny("llama"), spec_model=tiny("whisper"))
    assert main(["pack", str(tiny("llama")), "-tp=2", f"--output={tmp_path / 'two'}"]) == 0
    with pytest.raises(ConfigError, match="packed for 2 ranks"):
        snugllm.plan(tiny("llama"), spec_model=tmp_path / "two")


def test_a_packed_draft_keeps_its_own_dtype(tiny, tmp_path):
    assert main(["pack", str(tiny("llama")), "--dtype=float16", f"--output={tmp_path / 'p'}"]) == 0
    plan = snugllm.plan(tiny("llama"), dtype="float32", spec_model=tmp_path / "p")
    assert plan.draft().config.dtype == "float16"


def test_a_draft_is_planned_without_the_targets_overrides(tiny):
    plan = snugllm.plan(
        tiny("llama"), hf_overrides={"num_hidden_layers": 9}, spec_model=tiny("llama")
    )
    assert plan.draft_bytes == snugllm.plan(tiny("llama")).weights_bytes


def test_the_draft_is_in_the_plan_and_gives_its_memory_back(start, tiny, prompts, eager):
    sizes = {"max_num_seqs": 4, "prefix_cache_idle_seconds": 1000}
    plain = start(**sizes).memory_plan
    draft = start(tiny("qwen2"), quantization="int8", **sizes).memory_plan
    llm = start(speculative_config={"model": tiny("qwen2"), "quantization": "int8"}, **sizes)
    plan = llm.memory_plan
    assert plan.draft_bytes == draft.weights_bytes == plan.weights_bytes - plain.weights_bytes
    assert plan.kv_cache_bytes == plain.kv_cache_bytes + draft.kv_cache_bytes
    assert "for the draft model" in str(plan)
    llm.generate(prompts)
    usage = llm.memory_usage()
    assert usage["weights_bytes"] == plan.weights_bytes
    assert 0 < usage["kv_cache_bytes"] <= plan.kv_cache_bytes
    llm.reset_prefix_cache()
    assert llm.memory_usage()["kv_cache_bytes"] == llm.memory_usage()["activation_bytes"] == 0


def test_a_stream_and_the_servers_metrics(start, tiny, eager):
    params = {"max_tokens": 30, "seed": 3, "temperature": 0.7, "ignore_eos": True}
    (expected,) = start().generate("Hello there", snugllm.SamplingParams(**params))
    with closing(ThreadServer(tiny("llama"), spec_model=tiny("llama"), spec_tokens=2)) as server:
        body = {"model": MODEL, "prompt": "Hello there", "stream": True, **params}
        events = events_of(server.http.post("/v1/completions", json=body).text)
        lines = server.http.get("/metrics").text.splitlines()
    assert "".join(each["choices"][0]["text"] for each in events) == expected.outputs[0].text
    found = [
        (it.split("{")[0], float(it.split()[-1])) for it in lines if it.startswith("vllm:spec")
    ]
    names = ("drafts", "draft_tokens", "accepted_tokens", *["accepted_tokens_per_pos"] * 2)
    counts = zip(names, (10, 19, 19, 10, 9), strict=True)
    assert found == [(f"vllm:spec_decode_num_{name}_total", count) for name, count in counts]
