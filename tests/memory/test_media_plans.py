import pytest

from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB, machine, plan_for, plan_on

QWEN = FULL_SIZE / "Qwen2.5-VL-3B-Instruct"
GEMMA = FULL_SIZE / "gemma-3-27b-it"


def test_the_media_cache_is_4_gib_or_what_is_left():
    assert plan_for(QWEN).mm_processor_cache_bytes == 4 * GIB
    roomy = plan_on(
        machine(available=10 * GIB + (16 << 20)), QWEN, max_model_len=4096, max_num_seqs=2
    )
    assert roomy.kv_cache_sequences == 2
    assert 2 * GIB < roomy.mm_processor_cache_bytes < 4 * GIB
    tight = plan_for(QWEN, memory_budget="8GiB")
    assert 0 < tight.mm_processor_cache_bytes < tight.kv_cache_bytes
    assert tight.peak_bytes <= 8 * GIB
    assert "the media cache from 4.00 GiB to" in str(tight)


def test_a_media_cache_that_is_cut_leaves_structured_outputs_their_room():
    arguments = {"max_model_len": 4096, "max_num_seqs": 2}
    offline, served = (
        plan_on(machine(available=10 * GIB), QWEN, serving=each, **arguments)
        for each in (False, True)
    )
    assert offline.structured_outputs_bytes < served.structured_outputs_bytes
    for plan in (offline, served):
        plan.require_structured_outputs()
        assert plan.peak_bytes + plan.structured_outputs_bytes <= 10 * GIB


def test_a_given_media_cache_is_kept_and_advised_down():
    assert plan_for(QWEN, mm_processor_cache_gb=0.5).mm_processor_cache_bytes == GIB // 2
    plan = plan_for(QWEN, memory_budget="9GiB", mm_processor_cache_gb=4)
    assert {"mm_processor_cache_gb": 1} in [advice.args for advice in plan.advice]


def test_media_limits_are_advised_and_work():
    given = {"memory_budget": "7.4GiB", "max_model_len": 4096}
    plan = plan_for(QWEN, **given)
    (advice,) = [each for each in plan.advice if set(each.args) == {"limit_mm_per_prompt"}]
    assert advice.saves_bytes >= plan.peak_bytes - plan.limit_bytes > 0
    assert plan_for(QWEN, **given, **advice.args).fits


def test_the_plan_prints_each_modalitys_limit():
    limits = {"image": {"count": 5, "width": 560, "height": 560}, "video": 0}
    text = str(plan_for(QWEN, limit_mm_per_prompt=limits))
    assert "image: 5 in a prompt, each up to 313,600 pixels, 400 tokens, 919 KiB." in text
    assert "video: off." in text


def test_a_step_always_holds_a_span_that_cannot_be_split():
    least = plan_for(GEMMA, max_model_len=1024, memory_budget="1GiB")
    assert least.max_num_batched_tokens == 256
    with pytest.raises(ValueError, match="Raise it to 256"):
        plan_for(GEMMA, max_num_batched_tokens=128)


def test_on_a_gpu_the_media_cache_is_host_memory():
    small, large = (
        plan_for(QWEN, device="cuda", memory_budget="16GiB", mm_processor_cache_gb=gib)
        for gib in (0, 2)
    )
    assert large.peak_bytes == small.peak_bytes
    assert large.host_bytes - small.host_bytes == 2 * GIB


def test_cross_attention_has_a_pool_for_each_running_sequence(tiny):
    plan = plan_for(tiny("whisper"), max_num_seqs=3)
    assert plan.kv_cache_sequences == 3
    assert plan.kv_cache_tokens >= 3 * plan.max_model_len
