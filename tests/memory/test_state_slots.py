"""How a plan divides its cache between blocks and recurrent state."""

import pytest

from snugllm import plan
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB

QWEN = str(FULL_SIZE / "Qwen3.5-0.8B")
# In each of 18 layers: 16 heads of 128 x 128, and three rows of the filter's 6,144 columns.
SLOT_BYTES = 18 * 4 * (16 * 128 * 128 + 3 * 6144)


def planned(**arguments):
    found = plan(QWEN, **{"device": "cpu", "skip_tokenizer_init": True, **arguments})
    assert found.fits, found.problem
    return found


def test_the_defaults_keep_the_whole_context_and_fit_the_sequences_to_the_slots():
    found = planned(memory_budget="16GiB", kv_cache_memory_bytes=4 * GIB)
    assert (found.state_bytes_per_slot, found.kv_bytes_per_token) == (SLOT_BYTES, 12 << 10)
    assert (found.max_model_len, found.state_slots, found.max_num_seqs) == (262144, 53, 35)
    assert found.kv_cache_bytes == found.kv_cache_tokens * (12 << 10) + 53 * SLOT_BYTES
    assert "max_num_seqs from 256 to 35" in str(found)


@pytest.mark.parametrize("mebibytes", range(1700, 4000, 460))
def test_a_fitted_length_leaves_room_for_a_chat_to_hit(mebibytes):
    found = planned(memory_budget=f"{mebibytes}MiB")
    assert 0.97 * found.limit_bytes < found.peak_bytes + found.structured_outputs_bytes
    assert found.state_slots >= 3 and found.max_num_seqs < found.state_slots
    assert found.state_slots * SLOT_BYTES < 0.6 * found.kv_cache_bytes


def test_a_given_length_needs_only_one_slot():
    found = planned(memory_budget="16GiB", max_model_len=4096, kv_cache_memory_bytes="70MiB")
    assert (found.state_slots, found.max_num_seqs) == (1, 1)


def test_a_given_number_of_sequences_stays():
    few = planned(memory_budget="16GiB", max_model_len=2048, max_num_seqs=4)
    plain = planned(memory_budget="16GiB", max_num_seqs=4, enable_prefix_caching=False)
    assert (few.state_slots, plain.state_slots) == (10, 4)
    many = planned(memory_budget="3GiB", max_num_seqs=256)
    assert many.max_num_seqs == 256 and f"No more than {many.state_slots} can run" in str(many)


def test_ranks_divide_the_state():
    found = planned(memory_budget="16GiB", tensor_parallel_size=2)
    assert found.state_bytes_per_slot == SLOT_BYTES // 2
