"""Each example runs on a small checkpoint, and its option changes the tokens or the memory."""

import os
import runpy
import sys
from pathlib import Path

import pytest

from snugllm import LLM, plan
from snugllm.errors import RequestError

EXAMPLES = Path(__file__).parents[2] / "examples" / "conserving_memory"
LONG = {"max_position_embeddings": 32768}


class Run:
    def __init__(self, model, found):
        self.model, self.llm, self.output = model, found["llm"], found["output"]
        self.plan = self.llm.memory_plan
        self.demo = sys.modules["demo"]

    def without_option(self, question, *media):
        with LLM(self.model) as llm:
            return self.demo.ask(llm, question, *media)


@pytest.fixture
def example(monkeypatch, capsys):
    runs = []

    def run(name, model):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, str(model)])
        runs.append(Run(model, runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")))
        assert runs[-1].output.outputs[0].finish_reason in ("stop", "length")
        assert "Answer: " in capsys.readouterr().out
        return runs[-1]

    yield run
    for each in runs:
        each.llm.close()


@pytest.fixture
def qwen(tiny):
    return tiny("qwen2_5_vl", **LONG)


def tokens(output):
    return list(output.outputs[0].token_ids)


def test_every_example_has_a_test_and_is_listed():
    for path in EXAMPLES.glob("*.py"):
        if path.stem != "demo":
            assert f'"{path.stem}"' in Path(__file__).read_text()
            assert f"`{path.name}`" in (EXAMPLES / "README.md").read_text()


def test_tensor_parallel(example, tiny):
    run = example("tensor_parallel", tiny("granite"))
    with LLM(run.model) as whole:
        assert run.plan.weights_bytes < 0.6 * whole.memory_plan.weights_bytes
        assert tokens(run.demo.complete(whole, run.output.prompt)) == tokens(run.output)


def test_quantization(example, tiny):
    run = example("quantization", tiny("llama"))
    assert run.llm.memory_usage()["weights_bytes"] < 0.75 * plan(run.model).weights_bytes


def test_context_and_batch(example, tiny):
    run = example("context_and_batch", tiny("fuyu", **LONG))
    assert run.plan.kv_cache_tokens <= 2 * 2048 < plan(run.model).kv_cache_tokens
    assert len(run.output.prompt_token_ids) > 22 * 16


def test_cuda_graph_sizes(example, tiny):
    run = example("cuda_graph_sizes", tiny("llama"))
    gpu = {"device": "cuda", "memory_budget": "24GiB"}
    fewer = plan(run.model, compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}, **gpu)
    assert 0 < fewer.graph_bytes < plan(run.model, **gpu).graph_bytes


def test_enforce_eager(example, tiny):
    run = example("enforce_eager", tiny("llama"))
    assert run.plan.graph_bytes == 0
    assert (
        plan(run.model, enforce_eager=True, device="cuda", memory_budget="24GiB").graph_bytes == 0
    )


def test_cache_sizes(example, qwen, monkeypatch):
    before = plan(qwen)
    monkeypatch.setitem(os.environ, "VLLM_CPU_KVCACHE_SPACE", "4")
    run = example("cache_sizes", qwen)
    assert run.plan.kv_cache_bytes <= 1 << 28 < before.kv_cache_bytes
    assert run.plan.mm_processor_cache_bytes == int(0.05 * 2**30) < before.mm_processor_cache_bytes


def reserved(memory_plan):
    """Media memory, leaving out the cache, which takes what is left."""
    return memory_plan.media_bytes - memory_plan.mm_processor_cache_bytes


def test_limit_items(example, qwen):
    run = example("limit_items", qwen)
    assert reserved(run.plan) < reserved(plan(qwen))
    with pytest.raises(RequestError, match="At most 3 image"):
        run.demo.ask(run.llm, "?", *[run.demo.picture(56, 56)] * 4)


def test_no_video(example, qwen):
    run = example("no_video", qwen)
    assert reserved(run.plan) < reserved(plan(qwen))
    with pytest.raises(RequestError, match="At most 0 video"):
        run.demo.ask(run.llm, "?", run.demo.clip(56, 56, 2))


def test_text_only(example, tiny):
    run = example("text_only", tiny("gemma3"))
    text_model = plan(tiny("gemma3_text"))
    assert (run.plan.media_bytes, run.plan.weights_bytes) == (0, text_model.weights_bytes)
    assert run.plan.weights_bytes < plan(run.model).weights_bytes
    assert tokens(run.without_option("What is the capital of France?")) == tokens(run.output)


def test_size_hints(example, qwen):
    run = example("size_hints", qwen)
    assert reserved(run.plan) < reserved(plan(qwen, limit_mm_per_prompt={"image": 5, "video": 1}))
    assert [each.max_tokens for each in run.plan.media.limits] == [18 * 18, 16 * 23 * 23]


@pytest.mark.parametrize(
    ("name", "family", "saved_tokens"),
    [("max_pixels", "qwen2_5_vl", 41 * 30 - 31 * 23), ("max_dynamic_patch", "internvl", 8 * 16)],
)
def test_processor_options(example, tiny, name, family, saved_tokens):
    run = example(name, tiny(family))
    plain = run.without_option("What is this?", run.demo.picture(1600, 1200))
    assert len(plain.prompt_token_ids) - len(run.output.prompt_token_ids) == saved_tokens
    assert reserved(run.plan) < reserved(plan(run.model))
