import pytest

from snugllm.errors import ConfigError
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB, machine, plan_for, plan_on

LLAMA = FULL_SIZE / "Llama-3.1-8B-Instruct"
GPU_SETTINGS = {
    "gpu_memory_utilization",
    "enforce_eager",
    "compilation_config",
    "cpu_offload_gb",
    "tensor_parallel_size",
}
CUDA = {"device": "cuda"}

CASES = {
    "a long context": (
        {"memory_budget": "18GiB", "max_model_len": 32768},
        [{"max_model_len"}, {"kv_cache_dtype"}, {"quantization"}, {"memory_budget"}],
    ),
    "weights too large": ({"memory_budget": "6GiB"}, [{"quantization"}]),
    "both": (
        {"memory_budget": "6GiB", "max_model_len": 131072},
        [{"quantization", "max_model_len"}],
    ),
    "past the default ceiling": (
        {"max_model_len": 65536},
        [{"max_model_len"}, {"kv_cache_dtype"}, {"kv_cache_memory_bytes"}],
    ),
    "a large cache": (
        {"memory_budget": "18GiB", "kv_cache_memory_bytes": "8GiB", "max_model_len": 4096},
        [{"kv_cache_memory_bytes"}, {"max_num_seqs"}],
    ),
    "too few blocks": (
        {"num_gpu_blocks_override": 10, "max_model_len": 1024},
        [{"max_model_len"}, {"num_gpu_blocks_override"}],
    ),
    "a large step": (
        {"memory_budget": "16GiB", "max_num_batched_tokens": 32768},
        [{"max_num_batched_tokens"}],
    ),
    "float32": ({"memory_budget": "20GiB", "dtype": "float32"}, [{"dtype"}]),
    "a large queue": (
        {"memory_budget": "16GiB", "serving": True, "max_queued_bytes": "2GiB"},
        [{"max_queued_bytes"}],
    ),
    "a large draft": (
        {"memory_budget": "24GiB", "speculative_config": {"model": str(LLAMA)}},
        [{"speculative_config"}],
    ),
    "no room for a draft": (
        {"memory_budget": "17GiB", "spec_model": str(LLAMA), "spec_tokens": 3},
        [{"speculative_config", "spec_method", "spec_model", "spec_tokens"}],
    ),
    "a draft's cache": (
        {
            "memory_budget": "33GiB",
            "max_model_len": 16384,
            "spec_model": str(LLAMA),
            "weight_paging": "none",
        },
        [{"kv_cache_dtype"}],
    ),
    "a small GPU": (
        {**CUDA, "memory_budget": "12GiB"},
        [{"tensor_parallel_size"}, {"quantization"}, {"cpu_offload_gb"}],
    ),
    "many graphs": (
        {**CUDA, "memory_budget": "16.6GiB", "max_num_seqs": 512},
        [{"compilation_config"}, {"max_num_seqs"}],
    ),
}


def test_a_vision_model_starts_in_what_a_smaller_budget_says():
    model, given = FULL_SIZE / "Qwen2.5-VL-3B-Instruct", {"max_model_len": 16384}
    plan = plan_for(model, memory_budget="1GiB", **given)
    assert plan_for(model, memory_budget=plan.start_bytes, **given).fits
    assert {"memory_budget"} in [each.args.keys() for each in plan.advice]


def test_streaming_is_offered_with_the_changes_that_allow_it():
    plan = plan_for(LLAMA, memory_budget="900MiB", tensor_parallel_size=2)
    assert plan.advice[0].args == {"weight_paging": "all", "tensor_parallel_size": 1}


def test_a_small_cache_is_offered_neither_less_memory_nor_smaller_weights():
    plan = plan_for(LLAMA, kv_cache_memory_bytes="50MiB", max_model_len=4096, memory_budget="30GiB")
    assert plan.advice
    assert not any({"memory_budget", "quantization"} & each.args.keys() for each in plan.advice)


@pytest.mark.parametrize(("given", "expected"), CASES.values(), ids=CASES)
def test_advice_fits_when_it_is_followed(given, expected):
    plan = plan_for(LLAMA, **given)
    assert not plan.fits
    offered = [set(advice.args) for advice in plan.advice]
    assert all(names in offered for names in expected), offered
    for advice in plan.advice:
        assert plan_for(LLAMA, **{**given, **advice.args}).fits, advice
        assert plan.device != "cpu" or not GPU_SETTINGS & set(advice.args)


def test_advice_states_what_it_saves():
    plan = plan_for(LLAMA, memory_budget="18GiB", max_model_len=32768, weight_paging="none")
    savings = {" ".join(each.args): each.saves_bytes for each in plan.advice}
    assert savings["max_model_len"] == pytest.approx(2 * GIB, rel=0.02)
    assert savings["kv_cache_dtype"] == 4 * GIB * 124 // 256
    assert savings["memory_budget"] == 0
    with pytest.raises(ValueError, match=r"max_model_len=16384  \(saves 2.0\d GiB\)"):
        plan.require_fit()


def test_advice_leaves_room_for_free_memory_to_move():
    given = {"max_model_len": 32768}
    for advice in plan_on(machine(available=int(17.2 * GIB)), LLAMA, **given).advice:
        assert plan_on(machine(available=int(16.8 * GIB)), LLAMA, **{**given, **advice.args}).fits


def test_a_budget_that_the_machine_lacks_is_not_advised():
    plan = plan_on(machine(available=10 * GIB), LLAMA, memory_budget="9GiB")
    assert plan.advice
    assert not any("memory_budget" in advice.args for advice in plan.advice)


def test_a_hopeless_case_says_so():
    plan = plan_on(machine(available=GIB // 16), LLAMA)
    assert plan.advice == ()
    with pytest.raises(ConfigError, match="No engine argument makes up the difference"):
        plan.require_fit()


def test_local_ranks_on_a_cpu_are_advised_down():
    one = plan_for(LLAMA, memory_budget="1GiB").needed_bytes
    plan = plan_for(LLAMA, tensor_parallel_size=2, memory_budget=one)
    assert {"tensor_parallel_size": 1} in [advice.args for advice in plan.advice]


def test_a_quantized_checkpoint_is_not_advised_to_quantize():
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    plan = plan_for(LLAMA, hf_overrides={"quantization_config": awq}, memory_budget="4GiB")
    assert [set(advice.args) for advice in plan.advice] == [{"weight_paging"}, {"memory_budget"}]
