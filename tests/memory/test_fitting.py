import itertools
import random
import re

import pytest

from snugllm.errors import ConfigError, RequestError
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB, MIB, machine, plan_for, plan_on

LLAMA = FULL_SIZE / "Llama-3.1-8B-Instruct"
GRANITE = FULL_SIZE / "granite-3.1-8b-instruct"
GEMMA = FULL_SIZE / "gemma-3-27b-it"
SPACE = "VLLM_CPU_KVCACHE_SPACE"
TEN_MILLION = {"hf_overrides": {"max_position_embeddings": 10_000_000}}


@pytest.mark.parametrize(
    ("model", "parameters", "kv_kib"), [(LLAMA, 8_030_261_248, 128), (GRANITE, 8_170_848_256, 160)]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_published_models_have_their_known_sizes(model, parameters, kv_kib, device):
    plan = plan_for(model, device=device, memory_budget="80GiB")
    assert plan.weights_bytes == pytest.approx(2 * parameters, rel=1e-4)
    assert plan.kv_bytes_per_token == kv_kib << 10


@pytest.mark.parametrize(
    ("arguments", "weights_share", "kv_share"),
    [
        ({"quantization": "int8"}, 0.51, 1),
        ({"quantization": "fp8"}, 0.51, 1),
        ({"quantization": "int4"}, 0.3, 1),
        ({"kv_cache_dtype": "fp8"}, 1, 0.5),
        ({"kv_cache_dtype": "int8"}, 1, 132 / 256),
        ({"dtype": "float32"}, 2, 2),
        ({"tensor_parallel_size": 2}, 0.5, 0.5),
    ],
)
def test_options_shrink_their_entry(arguments, weights_share, kv_share):
    base, plan = plan_for(LLAMA), plan_for(LLAMA, **arguments)
    assert plan.weights_bytes / base.weights_bytes == pytest.approx(weights_share, abs=0.03)
    assert plan.kv_bytes_per_token == kv_share * base.kv_bytes_per_token


def test_the_kv_ceiling_follows_its_order_of_precedence(monkeypatch):
    def kv_bytes(**arguments):
        return plan_for(LLAMA, max_model_len=1024, **arguments).kv_cache_bytes

    assert kv_bytes() == 4 * GIB
    assert 8 * GIB < kv_bytes(memory_budget="24GiB") < 9 * GIB
    assert kv_bytes(gpu_memory_utilization=24 / 256) == kv_bytes(memory_budget="24GiB")
    assert kv_bytes(memory_budget="24GiB", kv_cache_memory_bytes="2GiB") == 2 * GIB
    for text, expected in (("0.25", GIB // 4), ("1", GIB), (" 6 ", 6 * GIB)):
        monkeypatch.setenv(SPACE, text)
        assert kv_bytes(memory_budget="24GiB", kv_cache_memory_bytes="2GiB") == expected
    assert kv_bytes(num_gpu_blocks_override=100) == 100 * 16 * 128 << 10


@pytest.mark.parametrize("text", ["-1", "abc", "0", "nan", "inf", "4GiB"])
def test_a_bad_kv_space_names_the_variable(monkeypatch, tiny, text):
    monkeypatch.setenv(SPACE, text)
    with pytest.raises(ConfigError, match=f"{SPACE}={text} is not valid"):
        plan_for(tiny())


def test_kv_space_is_for_cpus_only(monkeypatch):
    monkeypatch.setenv(SPACE, "0.25")
    plan = plan_for(LLAMA, device="cuda", memory_budget="24GiB")
    assert plan.kv_cache_bytes > GIB
    assert f"{SPACE} has no effect on a GPU." in plan.notes


def test_the_default_ceiling_shrinks_to_what_is_available():
    plan = plan_on(machine(available=17 * GIB), LLAMA)
    assert plan.fits
    assert 16.8 * GIB < plan.peak_bytes <= 17 * GIB
    assert "the KV cache to" in str(plan)


@pytest.mark.parametrize(
    "arguments", [{}, {"kv_cache_memory_bytes": "8GiB"}, {"memory_budget": "1TiB"}]
)
def test_the_cache_is_no_larger_than_its_sequences_can_use(arguments):
    assert plan_for(LLAMA, max_model_len=2048, max_num_seqs=2, **arguments).kv_cache_tokens == 4096


@pytest.mark.parametrize("model", [LLAMA, "tiny"])
def test_an_explicit_cache_over_the_budget_is_refused(monkeypatch, tiny, model):
    model = tiny() if model == "tiny" else model
    assert not plan_for(model, memory_budget="16GiB", kv_cache_memory_bytes="20GiB").fits
    monkeypatch.setenv(SPACE, "20")
    with pytest.raises(ConfigError, match=f"Lower {SPACE}"):
        plan_for(model, memory_budget="16GiB").require_fit()


@pytest.mark.parametrize("length", [None, -1])
def test_ten_million_positions_are_fitted_to_the_cache(length):
    plan = plan_for(LLAMA, kv_cache_memory_bytes="64MiB", max_model_len=length, **TEN_MILLION)
    assert (plan.fits, plan.max_model_len) == (True, 512)
    assert "max_model_len from 10,000,000 to 512" in str(plan)


def test_a_given_length_is_refused_with_one_that_starts():
    plan = plan_for(LLAMA, kv_cache_memory_bytes="64MiB", max_model_len=10**7, **TEN_MILLION)
    assert (plan.fits, plan.max_model_len) == (False, 10**7)
    with pytest.raises(ConfigError, match=r"allows 64.0 MiB(.|\n)*max_model_len=512"):
        plan.require_fit()


def test_a_length_past_the_models_own_needs_consent(monkeypatch, tiny):
    with pytest.raises(ConfigError, match="Set it to 2048 or less"):
        plan_for(tiny(), max_model_len=2049)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert plan_for(tiny(), max_model_len=2049).max_model_len == 2049


def test_a_budget_above_what_is_free_holds_only_for_another_machine():
    small = machine(available=20 * GIB)
    assert plan_on(small, LLAMA, memory_budget="64GiB", starting=False).peak_bytes > 63 * GIB
    here = plan_on(small, LLAMA, memory_budget="64GiB")
    assert here.peak_bytes <= 20 * GIB
    assert "more than the available RAM" in str(here)


def test_sliding_window_layers_hold_only_their_window():
    plan = plan_for(GEMMA, language_model_only=True, max_model_len=32768, max_num_seqs=1)
    window_tokens = 1024 + plan.max_num_batched_tokens + 16
    assert plan.kv_cache_bytes == (32768 * 80 + window_tokens * 416) << 10
    assert plan.kv_cache_sequences == 1


def test_without_chunked_prefill_a_step_holds_a_whole_prompt():
    plan = plan_for(LLAMA, enable_chunked_prefill=False, memory_budget="18GiB")
    assert plan.fits
    assert plan.max_num_batched_tokens >= plan.max_model_len > 4096


def test_a_budget_covers_local_ranks_together():
    local = plan_for(LLAMA, tensor_parallel_size=2, memory_budget="20GiB")
    assert (
        19.8 * GIB < local.needed_bytes == sum(each.peak_bytes for each in local.ranks) <= 20 * GIB
    )
    spread = {"tensor_parallel_size": 2, "memory_budget": "10GiB"}
    assert not plan_for(LLAMA, **spread).fits
    assert plan_for(LLAMA, distributed_executor_backend="ray", **spread).fits


def test_uneven_ranks_are_planned_by_the_largest():
    plan = plan_for(LLAMA, tensor_parallel_size=3, device="cuda", memory_budget="8GiB")
    assert len({each.kv_cache_bytes for each in plan.ranks}) > 1
    assert plan.peak_bytes == max(each.peak_bytes for each in plan.ranks) <= 8 * GIB
    assert [plan.backend_settings(rank).device for rank in range(3)] == [
        "cuda:0",
        "cuda:1",
        "cuda:2",
    ]


def test_serving_adds_the_server_and_its_queue(tiny):
    offline, serving = plan_for(tiny()), plan_for(tiny(), serving=True, max_queued_bytes="100MiB")
    assert offline.max_queued_bytes == 0
    assert serving.runtime_bytes > offline.runtime_bytes + 25 * MIB
    assert serving.request_bytes > serving.max_queued_bytes == 100 * MIB


CHOICES = {
    "max_model_len": [-1, 2, 100, 1000, 2048],
    "max_num_seqs": [1, 3, 64, 100],
    "max_num_batched_tokens": [100, 2048, 4096],
    "kv_cache_memory_bytes": [1 << 16, MIB, 32 * MIB, GIB],
    "kv_cache_dtype": ["fp8", "float32"],
    "block_size": [32, 128],
    "serving": [True],
    "quantization": ["int8"],
}


@pytest.mark.parametrize("seed", range(40))
def test_any_arguments_fit_as_given_or_get_advice_that_does(tiny, seed):
    draw = random.Random(seed)
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3}
    model = tiny(draw.choice(["llama", "mistral"]))
    floor = plan_for(model, hf_overrides=shape, memory_budget="1MiB").peak_bytes
    given = {name: draw.choice(values) for name, values in CHOICES.items() if draw.random() < 0.35}
    budget = int(floor * draw.uniform(0.8, 1.5))
    given |= {"hf_overrides": shape, "memory_budget": budget}
    plan = plan_for(model, **given)
    if not plan.fits:
        assert plan.advice
        for advice in plan.advice:
            assert plan_for(model, **{**given, **advice.args}).fits, advice
        return
    assert plan.peak_bytes <= budget
    assert plan.kv_cache_sequences >= 1
    assert plan.kv_cache_bytes <= given.get("kv_cache_memory_bytes", budget)
    assert plan.max_num_batched_tokens >= plan.max_num_seqs
    for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size"):
        assert given.get(name, -1) in (-1, getattr(plan, name))
    assert (
        plan.kv_cache_dtype
        == {"fp8": "fp8_e4m3", "float32": "float32", None: "float16"}[given.get("kv_cache_dtype")]
    )


def test_structured_outputs_have_room_or_are_refused_with_a_cure():
    roomy = plan_for(LLAMA, memory_budget="16GiB")
    assert roomy.peak_bytes + roomy.structured_outputs_bytes <= 16 * GIB
    roomy.require_structured_outputs()

    least = plan_for(LLAMA, memory_budget="1GiB").peak_bytes
    with pytest.raises(RequestError, match="MiB more") as refusal:
        plan_for(LLAMA, memory_budget=least + 30 * MIB).require_structured_outputs()
    more = int(re.search(r"(\d+) MiB more", str(refusal.value))[1])
    plan_for(LLAMA, memory_budget=least + (30 + more) * MIB).require_structured_outputs()


@pytest.mark.parametrize(
    ("name", "given"), [("Qwen3.5-0.8B", {}), ("Llama-3.1-8B-Instruct", {"max_num_seqs": 1})]
)
def test_a_lone_sequences_context_comes_before_a_long_step(name, given):
    given = given | {
        "weight_paging": "none",
        "skip_tokenizer_init": True,
        "language_model_only": True,
    }
    least = plan_for(FULL_SIZE / name, **given).start_bytes
    budgets = range(least, least + 300 * MIB, 10 * MIB)
    lengths = [
        plan_for(FULL_SIZE / name, memory_budget=it, **given).max_model_len for it in budgets
    ]
    assert all(after > 0.75 * before for before, after in itertools.pairwise(lengths))


def test_the_plan_refuses_a_block_size_that_the_kernels_would():
    with pytest.raises(ConfigError, match="multiple of 16"):
        plan_for(LLAMA, block_size=7)
