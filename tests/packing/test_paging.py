import math
import os
import shutil

import pytest

import snugllm
from snugllm.cli import main
from snugllm.engine.mixed_steps import mixed_prefill_tokens
from snugllm.errors import ConfigError, StepError
from snugllm.graph import extents
from snugllm.memory import disk, paging
from snugllm.memory.speed import TYPICAL_DISK_BANDWIDTH
from snugllm.weights.packed import cache as cache_module
from tests.checkpoints import FULL_SIZE
from tests.gguf.files import converted, with_random_blocks, write
from tests.memory.machines import plan_for
from tests.packing.asking import PROMPTS, SMALL, answers, answers_from, budget, counters, started

THIRTY = FULL_SIZE / "Qwen3-30B-A3B"


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(("mode", "share"), [("auto", 0), ("auto", 0.9), ("all", 0), ("all", 0.3)])
def test_paged_weights_give_the_same_bits(mixture, quantization, mode, share):
    arguments = {"quantization": quantization, "weight_paging": mode}
    expected = answers_from(mixture, quantization=quantization, weight_cache=False)
    with started(mixture, memory_budget=budget(mixture, share, **arguments), **arguments) as llm:
        plan = llm.memory_plan
        assert plan.paged_bytes > 0 and plan.peak_bytes <= plan.limit_bytes
        assert answers(llm) == expected
        assert [answers(llm, [each])[0] for each in PROMPTS] == expected
        assert llm.memory_usage()["weights_bytes"] <= plan.weights_bytes
        counts = counters(llm)
        assert counts["paged_read_bytes"] > 0 and counts["expert_hits"] < counts["expert_queries"]
        llm.sleep()
        llm.wake_up()
        assert counters(llm)["paged_read_bytes"] == counts["paged_read_bytes"]
        assert answers(llm) == expected


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_experts_borrow_the_idle_cache_and_give_it_back(tiny, family):
    widths = {"head_dim": 128, "intermediate_size": 2048, "moe_intermediate_size": 2048}
    folder = tiny(family, **widths, num_local_experts=16, num_experts=16)
    sizes = {"kv_cache_memory_bytes": 12 << 20, "max_num_seqs": 200, "enable_prefix_caching": True}
    arguments = SMALL | sizes | {"dtype": "float32"}
    least = snugllm.plan(str(folder), **arguments).start_bytes
    crowd = [[3 + row, *range(5, 250)] for row in range(60)]
    with started(folder, **arguments, weight_cache=False) as llm:
        expected, crowded = answers(llm), answers(llm, crowd)
    with started(folder, **arguments, memory_budget=least) as llm:
        plan, borrowed = llm.memory_plan, []
        for prompts, wanted in ((PROMPTS, expected), (crowd, crowded), (PROMPTS, expected)):
            llm.reset_prefix_cache()
            assert answers(llm, prompts) == wanted
            held = llm.memory_usage()
            idle_activations = plan.activation_bytes - held["activation_bytes"]
            borrowed.append(held["weights_bytes"] - plan.weights_bytes - idle_activations)
            assert borrowed[-1] + held["kv_cache_bytes"] <= plan.kv_cache_bytes
            assert answers(llm) == expected
        assert borrowed[1] <= 0 < 1 << 20 < min(borrowed[0], borrowed[2])
    assert "while that is idle" in str(plan)


def test_experts_borrow_a_long_steps_room_and_give_it_back(tiny):
    folder = tiny("mixtral", hidden_size=512, intermediate_size=512, num_local_experts=32)
    arguments = SMALL | {"max_model_len": 2000, "max_num_batched_tokens": 2000, "dtype": "float32"}
    least, long = snugllm.plan(str(folder), **arguments).start_bytes, PROMPTS[0] * 6
    with started(folder, **arguments, weight_cache=False) as llm:
        expected = answers(llm, [long, PROMPTS[1]])
    with started(folder, **arguments, memory_budget=least) as llm:
        plan, slots = llm.memory_plan, []
        parts = ("weights_bytes", "kv_cache_bytes", "activation_bytes")
        for is_long in (False, True, False):
            if is_long:
                llm.generate({"prompt_token_ids": long}, snugllm.SamplingParams(max_tokens=1))
            else:
                assert [answers(llm, PROMPTS[1:2])[0] for _ in range(3)] == expected[1:] * 3
            held = llm.memory_usage()
            assert sum(held[it] for it in parts) <= sum(getattr(plan, it) for it in parts)
            slots.append(held["weights_bytes"])
        assert slots[1] + plan.kv_cache_bytes < min(slots[0], slots[2])
        assert answers(llm, [long]) == expected[:1]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma4_text"])
def test_dense_layers_stream_in_pieces(tiny, family, monkeypatch):
    monkeypatch.setattr(extents, "_PIECE_BYTES", 5000)
    folder, arguments = tiny(family, intermediate_size=1000), {"quantization": "int4"}
    expected = answers_from(folder, **arguments, weight_cache=False)
    arguments["weight_paging"] = "all"
    assert (
        answers_from(folder, memory_budget=budget(folder, 0, **arguments), **arguments) == expected
    )


def test_gguf_experts_of_unequal_sizes_are_paged(tiny, tmp_path):
    keys, tensors = converted(tiny("mixtral", intermediate_size=256, num_local_experts=16), "llama")
    stored, _ = with_random_blocks(tensors, ["Q5_0", "Q8_0", "MXFP4", "Q4_1", "IQ4_NL"])
    path = write(tmp_path / "model.gguf", "llama", keys, stored)
    assert answers_from(path, memory_budget=budget(path, 0.3)) == answers_from(
        path, weight_cache=False
    )


def test_a_chunk_reads_each_expert_once(mixture):
    with started(mixture, memory_budget=budget(mixture, 0.3)) as llm:
        llm.generate({"prompt_token_ids": PROMPTS[0]}, snugllm.SamplingParams(max_tokens=1))
        assert counters(llm)["paged_read_bytes"] < 1.05 * llm.memory_plan.paged_bytes


def test_an_unset_context_takes_a_quarter_of_the_room(mixture):
    least = snugllm.plan(str(mixture), device="cpu").start_bytes
    plans = [
        snugllm.plan(str(mixture), device="cpu", memory_budget=least + n) for n in (0, 4 << 20)
    ]
    assert 2.8 * 2**20 < plans[1].weights_bytes - plans[0].weights_bytes <= 4 * 2**20
    assert "stay on disk" in str(plans[1]) and plans[1].packed_bytes > plans[1].paged_bytes > 0
    assert not snugllm.plan(str(mixture), device="cpu", memory_budget=least - 1).fits


@pytest.mark.parametrize("serving", [False, True])
def test_more_memory_never_leaves_a_cramped_context(serving, monkeypatch):
    monkeypatch.setenv("SNUGLLM_CACHE_SIZE", "32GiB")

    def planned(**arguments):
        return plan_for(THIRTY, quantization="int4", serving=serving, **arguments)

    whole = planned(weight_paging="none").start_bytes
    plans = [planned(memory_budget=whole + (each << 20)) for each in range(-100, 1000, 100)]
    assert all(each.fits and each.max_model_len >= 4096 for each in plans)
    assert plans[1].paged_bytes and "beside a context of 128 tokens" in " ".join(plans[1].notes)
    assert not plans[-1].paged_bytes
    for given in ({"weight_paging": "none"}, {"weight_cache": False}, {"max_model_len": 128}):
        plan = planned(memory_budget=whole, **given)
        assert plan.fits and not plan.paged_bytes and plan.max_model_len == 128
    small_cache = planned(memory_budget=whole + (500 << 20), kv_cache_memory_bytes=100 << 20)
    assert small_cache.max_model_len < 4096 and not small_cache.paged_bytes


@pytest.mark.parametrize("serving", [False, True])
def test_paged_steps_are_long_and_cost_no_context(serving, monkeypatch):
    def planned(**arguments):
        return plan_for(THIRTY, quantization="int4", serving=serving, **arguments)

    plan = planned(memory_budget="4GiB")
    assert plan.fits and plan.max_num_batched_tokens == 2048
    assert planned(memory_budget="4GiB", max_num_batched_tokens=300).max_num_batched_tokens == 300
    assert planned(memory_budget="40GiB").max_num_batched_tokens == 512
    mixed = [mixed_prefill_tokens(planned(memory_budget=f"{gib}GiB")) for gib in (4, 12, 40)]
    assert mixed[0] > mixed[1] > mixed[2] == 64
    monkeypatch.setattr(paging, "LONGEST_STEP_TOKENS", 0)
    short = planned(memory_budget="4GiB")
    assert (short.max_model_len, short.num_blocks) == (plan.max_model_len, plan.num_blocks)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_a_lengthened_step_fits_and_runs_a_full_context(tiny, family):
    widths = {"intermediate_size": 2048, "moe_intermediate_size": 2048}
    folder = tiny(family, **widths, num_local_experts=32, num_experts=32)
    least, whole = (plan_for(folder, weight_paging=mode).start_bytes for mode in ("auto", "none"))
    plans = [plan_for(folder, memory_budget=it) for it in range(least, whole, (whole - least) // 9)]
    assert all(each.fits and each.paged_bytes and each.kv_cache_sequences >= 1 for each in plans)
    assert plans[0].max_num_batched_tokens < plans[-1].max_num_batched_tokens
    with snugllm.LLM(str(folder), device="cpu", memory_budget=plans[-1].limit_bytes) as llm:
        prompt = [5 + at % 300 for at in range(llm.memory_plan.max_model_len - 8)]
        found = answers(llm, [prompt])
    with snugllm.LLM(str(folder), device="cpu", weight_cache=False) as llm:
        assert answers(llm, [prompt]) == found


def test_the_advice_offers_paging(mixture, tiny):
    plan = snugllm.plan(
        str(mixture), **SMALL, memory_budget=budget(mixture, 0), weight_paging="none"
    )
    assert not plan.fits and {"weight_paging": "auto"} in [each.args for each in plan.advice]
    folder = tiny("llama", num_hidden_layers=1)
    large = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 32}
    plan = snugllm.plan(str(folder), device="cpu", hf_overrides=large, memory_budget="400MiB")
    assert plan.advice[0].args == {"weight_paging": "all"}


def test_without_a_place_to_pack_it_is_refused_with_the_cure(mixture, tmp_path, monkeypatch):
    tight = budget(mixture, 0.3)
    with pytest.raises(ConfigError, match=r"weight_cache=False.*snugllm pack"):
        started(mixture, memory_budget=tight, weight_cache=False)
    with monkeypatch.context() as patch:
        patch.setattr(cache_module.WeightCache, "_free_bytes", lambda self: 1000)
        with pytest.raises(ConfigError, match=r"of disk.*SNUGLLM_CACHE"):
            started(mixture, memory_budget=tight)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "is_in_memory", lambda path: True)
        with pytest.raises(ConfigError, match="is in RAM"):
            started(mixture, memory_budget=tight)
    assert main(["pack", str(mixture), "--output", str(tmp_path / "packed")]) == 0
    found = answers_from(tmp_path / "packed", memory_budget=tight, weight_cache=False)
    assert found == answers_from(mixture, weight_cache=False)


def test_dense_layers_that_fit_are_not_streamed_for_a_longer_context(monkeypatch):
    monkeypatch.setenv("SNUGLLM_CACHE_SIZE", "32GiB")
    model, given = FULL_SIZE / "Llama-3.1-8B-Instruct", {"quantization": "int4"}
    given["memory_budget"] = plan_for(model, **given, weight_paging="none").start_bytes
    auto, streaming = (plan_for(model, **given, weight_paging=it) for it in ("auto", "all"))
    assert 0 < auto.paged_bytes == streaming.paged_bytes


def test_weights_that_fit_never_depend_on_the_cache(tiny, monkeypatch):
    model = tiny("mixtral", hidden_size=512, intermediate_size=512, num_local_experts=32)
    whole = snugllm.plan(str(model), device="cpu", weight_paging="none").start_bytes
    given = {"device": "cpu", "memory_budget": whole}
    with snugllm.LLM(str(model), **given) as llm:
        assert llm.memory_plan.paged_bytes
    with monkeypatch.context() as patch:
        patch.setattr(cache_module.WeightCache, "is_writable", lambda self: False)
        assert not snugllm.plan(str(model), **given).paged_bytes
    monkeypatch.setenv("SNUGLLM_CACHE_SIZE", "1MiB")
    assert not snugllm.plan(str(model), **given).paged_bytes


def test_an_entry_that_is_paged_may_pass_the_cap(mixture, cache, monkeypatch):
    monkeypatch.setenv("SNUGLLM_CACHE_SIZE", "1MiB")
    answers_from(mixture, memory_budget=budget(mixture, 0.3))
    again = snugllm.plan(str(mixture), **SMALL, memory_budget=budget(mixture, 0.3))
    assert "An earlier start packed" in " ".join(again.notes)
    assert [each.num_bytes > 1 << 20 for each in cache.entries()] == [True]


@pytest.mark.parametrize("message", ["fails its checksum", "cut short"])
def test_a_failed_read_fails_its_requests_and_names_the_file(mixture, tmp_path, message):
    folder = tmp_path / "packed"
    assert main(["pack", str(mixture), "--output", str(folder)]) == 0
    path, expected = folder / "rank-0-part-0.weights", answers_from(mixture, weight_cache=False)
    sound = shutil.copy(path, tmp_path / "sound")
    with started(folder, memory_budget=budget(folder, 0)) as llm:
        os.truncate(path, (size := path.stat().st_size) // 2)
        if "checksum" in message:
            os.truncate(path, size)
        with pytest.raises(StepError, match=f"{path}.*{message}"):
            answers(llm)
        path.write_bytes(sound.read_bytes())
        assert answers(llm) == expected


def test_a_damaged_entry_that_is_paged_is_made_anew(mixture, cache):
    tight = budget(mixture, 0)
    expected, (entry,) = answers_from(mixture, memory_budget=tight), cache.entries()
    with open(entry.path / "rank-0-part-0.weights", "r+b") as file:
        file.seek(-2 << 20, os.SEEK_END)
        file.write(bytes(2 << 20))
    with pytest.raises(StepError, match="removed from the weight cache"):
        answers_from(mixture, memory_budget=tight)
    assert answers_from(mixture, memory_budget=tight) == expected


def test_an_engine_packs_its_damaged_entry_again(mixture, cache):
    with started(mixture, memory_budget=budget(mixture, 0)) as llm:
        expected = answers(llm)
        (path,) = cache.entries()[0].path.glob("*.weights")
        path.write_bytes(bytes(path.stat().st_size))
        with pytest.raises(StepError, match="fails its checksum"):
            answers(llm)
        assert answers(llm) == expected and [it.is_in_use for it in cache.entries()] == [True]


def test_a_prediction_heads_experts_are_paged_too(tiny):
    sizes = {"moe_intermediate_size": 2048, "num_experts": 16, "mtp_num_hidden_layers": 1}
    folder, drafting = tiny("qwen3_5_moe_text", **sizes), {"speculative_config": {"method": "mtp"}}
    with started(folder, memory_budget=budget(folder, 0.2, **drafting), **drafting) as llm:
        assert answers(llm) == answers_from(folder, weight_cache=False)
        plan = llm.memory_plan
    assert any(name.startswith("mtp.") for name in plan.backend_settings().paging.groups)
    plain, whole = (snugllm.plan(str(folder), **SMALL, **each) for each in ({}, drafting))
    added = whole.weights_bytes - plain.weights_bytes
    assert 0 < plan.active_weights_bytes - plain.active_weights_bytes < added / 2


def test_an_encoder_is_streamed_before_the_layers_that_every_token_reads():
    folder = FULL_SIZE / "Qwen2.5-VL-3B-Instruct"
    plan = plan_for(folder, weight_paging="all", memory_budget="7000MiB")
    paged, weights = plan.backend_settings().paging.groups, plan.model().weights
    sizes = {name: 2 * math.prod(spec.shape) for name, spec in weights.items()}
    encoder = {name for name in weights if name.startswith("visual.")}
    assert sum(sizes[name] for name in encoder - paged) < 50 << 20
    # With memory that costs no time, the estimate is that of reading the decoder's part.
    streamed = sum(sizes[name] for name in paged - encoder)
    assert plan.tokens_per_second(1e18) == pytest.approx(TYPICAL_DISK_BANDWIDTH / streamed)
