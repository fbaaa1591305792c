"""The figures that lead a plan: to start, a chat, and the bytes behind the expected speed."""

import pytest

import snugllm
from snugllm.cli import main
from snugllm.memory.speed import TYPICAL_DISK_BANDWIDTH, miss_rate
from snugllm.memory.table import draw_table
from snugllm.weights.packed.cache import WeightCache
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB, plan_for

LLAMA = FULL_SIZE / "Llama-3.1-8B-Instruct"


@pytest.mark.parametrize("disk_bytes", [0, 100 * GIB])
@pytest.mark.parametrize(
    "given", [{}, {"max_model_len": 8192}, {"serving": True}, {"weight_cache": False}]
)
def test_to_start_is_the_smallest_budget_that_fits(given, disk_bytes, monkeypatch):
    monkeypatch.setattr(WeightCache, "room_bytes", lambda _: disk_bytes)
    least = plan_for(LLAMA, **given).start_bytes
    assert plan_for(LLAMA, memory_budget=least, **given).fits
    assert not plan_for(LLAMA, memory_budget=least - 1, **given).fits


def test_a_chat_uses_the_cache_of_its_own_tokens():
    plan = plan_for(LLAMA)
    fixed = plan.runtime_bytes + plan.weights_bytes + plan.activation_bytes
    assert plan.chat_bytes == fixed + 2048 * plan.kv_bytes_per_token < plan.peak_bytes - 3 * GIB


def test_a_token_reads_the_matrices_and_its_context_but_not_the_embedding():
    plan = plan_for(LLAMA)
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert plan.token_read_bytes == 2 * (32 * layer + 128256 * 4096) + 1024 * 131072
    assert plan.tokens_per_second(100e9, 8192) < plan.tokens_per_second(100e9) < 7


@pytest.mark.parametrize(("num_threads", "kib"), [(1, 80), (2, 160), (8, 160)])
def test_each_product_costs_more_where_threads_must_be_joined(num_threads, kib):
    plan = plan_for(LLAMA, num_threads=num_threads)
    overhead = 1 / plan.tokens_per_second(1) - plan.token_read_bytes
    assert overhead == pytest.approx((32 * 7 + 1) * kib * 1024)


@pytest.mark.parametrize(
    ("chosen", "hits"),
    [(1 / 32, (0.475, 0.613, 0.751, 0.908)), (1 / 8, (0.265, 0.434, 0.619, 0.83))],
)
def test_the_expected_misses_are_those_of_real_routers(chosen, hits):
    expected = [1 - miss_rate(held, chosen) for held in (0, 0.06, 0.125, 0.25, 0.5, 1)]
    assert expected == pytest.approx([0, *hits, 1], abs=0.03)


@pytest.fixture
def typical_disk(monkeypatch):
    """Another test may have left a file in the weight cache, which would be timed."""
    monkeypatch.setattr("snugllm.memory.memory_plan.measure_disk", lambda _: None)


def test_a_long_context_is_expected_to_take_back_the_experts_slots(typical_disk):
    plan = plan_for(FULL_SIZE / "Qwen3-30B-A3B", quantization="int4", memory_budget="4GiB")
    # With memory of any speed, only the disk counts.
    short, long = (plan.tokens_per_second(1e30, count) for count in (1, plan.max_model_len))
    assert 1.1 * long < short < 1.4 * long


def test_a_quarter_of_the_shorter_of_reading_and_computing_is_hidden(typical_disk):
    plan = plan_for(FULL_SIZE / "Qwen3-30B-A3B", quantization="int4", memory_budget="4GiB")
    disk, memory_bytes = (1 / plan.tokens_per_second(rate, 100) for rate in (1e30, 1))
    for memory, expected in ((0.1, 1.075), (1, 1.75), (10, 10.75)):
        speed = plan.tokens_per_second(memory_bytes / (memory * disk), 100)
        assert 1 / speed == pytest.approx(expected * disk)


def test_the_least_speed_is_that_of_experts_chosen_evenly(typical_disk):
    thirty = FULL_SIZE / "Qwen3-30B-A3B"
    given = {"quantization": "int4", "skip_tokenizer_init": True, "max_model_len": 2048}
    plan = plan_for(thirty, memory_budget="8GiB", **given)
    least, usual = plan.speed_range(1e30, 100)
    assert usual == plan.tokens_per_second(1e30, 100)
    # benches/paging.py counts 424 MiB a token with uniform routing.
    assert TYPICAL_DISK_BANDWIDTH / least == pytest.approx(424 << 20, rel=0.1)
    lines = draw_table(plan, speeds=(least, usual)).splitlines()
    assert f"  as low as   {least:9.2g}  if its experts are chosen evenly" in lines

    resident = plan_for(thirty, memory_budget="32GiB", **given)
    speeds = resident.speed_range(50e9)
    assert speeds[0] == speeds[1] and "as low as" not in draw_table(resident, speeds=speeds)


def test_a_token_reads_no_encoder_and_only_a_window_of_its_context():
    gemma = FULL_SIZE / "gemma-3-27b-it"
    plan = plan_for(gemma, memory_budget="80GiB")
    assert plan._reads == plan_for(gemma, memory_budget="80GiB", language_model_only=True)._reads
    growth = plan._reads.total_bytes(3024) - plan._reads.total_bytes(2024)
    assert growth == 1000 * plan.kv_bytes_per_token * 10 // 62


def test_a_token_reads_only_the_experts_that_it_chooses(tiny):
    one, two = (
        snugllm.plan(str(tiny("mixtral")), device="cpu", hf_overrides={"num_experts_per_tok": k})
        for k in (1, 2)
    )
    more = two.active_weights_bytes - one.active_weights_bytes
    assert two.token_read_bytes - one.token_read_bytes == pytest.approx(more, abs=2) and more > 0


def test_advice_owns_up_to_a_short_context():
    budget = plan_for(LLAMA, quantization="int4").start_bytes
    (advice, *_) = plan_for(LLAMA, memory_budget=budget).advice
    assert (advice.args, advice.max_model_len) == ({"quantization": "int4"}, 128)
    assert advice.cost == "a context of 128 tokens; 4-bit weights lose some quality"


def test_the_speed_is_shown_where_the_bandwidth_is_known(capsys):
    def headline(*flags):
        assert main(["plan", str(LLAMA), "--memory-budget=24GiB", *flags]) == 0
        return [line[:14].strip() for line in capsys.readouterr().out.split("\n\n")[1].splitlines()]

    assert headline("--device=cpu") == ["to start", "a chat", "at most", "speed"]
    assert headline("--device=cuda") == ["to start", "it takes"]
    assert headline("--device=cuda", "--memory-bandwidth=900GB/s")[-1] == "speed"
