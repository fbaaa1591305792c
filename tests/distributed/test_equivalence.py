"""Two and three real processes, joined by Gloo and shared memory, against one."""

from pathlib import Path

import pytest

from snugllm import SamplingParams, StructuredOutputsParams
from tests.checkpoints import FAMILIES
from tests.distributed.scoring import (
    PROMPT,
    SCORED,
    assert_close,
    engine,
    scores,
    scores_from,
    scores_of,
    usage_by_rank,
)
from tests.media.asking import PLACEHOLDERS, prompt
from tests.models.samples import picture, sound

pytestmark = pytest.mark.usefixtures("pooled")

PUBLISHED = Path(__file__).parents[1] / "weights" / "published"
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
GENERATED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)


def assert_ranks_agree(folder, sizes=(2, 3), tolerance=2e-4, **arguments):
    expected = scores_from(folder, 1, **arguments)
    for size in sizes:
        assert_close(scores_from(folder, size, **arguments), expected, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tiny, family):
    asked, like = {}, "smolvlm" if family == "idefics3" else family
    if like in PLACEHOLDERS:
        asked = {"prompt": prompt(like, picture(90, 60))}
    if family == "whisper":
        text = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
        audio = {"prompt": text, "multi_modal_data": {"audio": (sound(9000), 16_000)}}
        asked = {"prompt": audio, "params": GENERATED}
    assert_ranks_agree(tiny(family), **asked, **EXACT)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantizing_while_loading(tiny, quantization):
    # Seed 0 puts an activation on the edge of two int8 codes, which the order of a sum then picks.
    folder = tiny("llama", seed=1, hidden_size=256, intermediate_size=384)
    assert_ranks_agree(folder, tolerance=0.02, quantization=quantization, **EXACT)


@pytest.mark.parametrize("name", sorted(p.parent.name for p in PUBLISHED.glob("*/config.json")))
def test_quantized_checkpoints(name):
    assert_ranks_agree(PUBLISHED / name, tolerance=0.02, skip_tokenizer_init=True, **EXACT)


def test_an_mlp_is_cut_between_groups(tiny):
    with engine(
        tiny("llama", hidden_size=256, intermediate_size=384), 2, quantization="int8"
    ) as llm:
        name = "model.layers.0.mlp.down_proj.weight"
        assert [llm.memory_plan.model(rank).weights[name].shape[1] for rank in (0, 1)] == [256, 128]


def test_uneven_heads_and_an_odd_vocabulary(tiny):
    folder = tiny("llama", num_attention_heads=8, num_key_value_heads=4, vocab_size=515)
    assert_ranks_agree(folder, sizes=[3], **EXACT)


def test_the_torch_backend(tiny):
    assert_ranks_agree(tiny("llama"), backend="torch", **EXACT)
    image = prompt("smolvlm", picture(90, 60))
    assert_ranks_agree(tiny("smolvlm"), sizes=[2], prompt=image, backend="torch", **EXACT)


def test_overlapped_steps_as_on_cuda(tiny):
    with engine(tiny("llama"), 2, backend="torch", **EXACT) as llm:
        expected = scores(llm)
        llm._engine._backend.overlaps = True
        assert_close(scores(llm), expected)


def test_real_weights():
    text = "The three primary colours, as every painter knows, are"
    assert_ranks_agree(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        prompt=text,
        tolerance=1e-3,
        max_model_len=64,
        **EXACT,
    )


@pytest.mark.parametrize("size", [2, 3])
def test_gloo_alone_gives_the_bits_of_shared_memory(tiny, monkeypatch, size):
    shared = scores_from(tiny("llama", vocab_size=515), size)
    monkeypatch.setenv("SNUGLLM_SHARED_MEMORY", "0")
    assert scores_from(tiny("llama", vocab_size=515), size) == shared


def test_a_batch_does_not_change_a_request_at_three_ranks(tiny):
    # The long prompt takes the two-round path of the all-reduce, and in more than one piece.
    long = {"prompt_token_ids": [i % 97 for i in range(1100)]}
    folder = tiny("llama", hidden_size=256, intermediate_size=384)
    with engine(folder, 3, enable_prefix_caching=False, max_num_batched_tokens=1200) as llm:
        alone = scores(llm)
        assert scores_of(llm.generate([long, PROMPT], SCORED, use_tqdm=False)[1]) == alone


def test_the_sampling_rank_applies_seeds_penalties_and_grammars(tiny):
    choice = StructuredOutputsParams(choice=["left", "right"])
    params = [
        SamplingParams(seed=5, n=2, max_tokens=8, repetition_penalty=1.3),
        SamplingParams(seed=5, structured_outputs=choice),
    ]

    def texts(size):
        with engine(tiny("llama"), size, **EXACT) as llm:
            outputs = llm.generate(["One", "Two"], params, use_tqdm=False)
        return [each.text for output in outputs for each in output.outputs]

    assert (found := texts(2)) == texts(1)
    assert found[-1] in ("left", "right")


def test_each_rank_reads_and_holds_half_as_planned_and_sleeps(tiny):
    folder = tiny("llama", hidden_size=256, intermediate_size=384)
    with engine(folder, 1) as llm:
        whole = llm.memory_plan
    with engine(folder, 2) as llm:
        before, plan = scores(llm), llm.memory_plan
        assert plan.kv_bytes_per_token * 2 == whole.kv_bytes_per_token
        for usage, planned in zip(usage_by_rank(llm), plan.ranks, strict=True):
            assert usage["weights_bytes"] == planned.weights_bytes <= 0.55 * whole.weights_bytes
            assert usage["bytes_read"] <= 0.55 * (folder / "model.safetensors").stat().st_size
        llm.sleep()
        assert llm.memory_usage()["weights_bytes"] == 0
        llm.wake_up()
        assert scores(llm) == before
