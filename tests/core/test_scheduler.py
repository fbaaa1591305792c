"""The scheduler as Python sees it. Its logic has property tests in snugllm-core."""

import numpy as np
import pytest

from snugllm._native import Scheduler, blocks_needed
from snugllm.graph.model import KVGroup

FULL = KVGroup(1, 1, 8)
WINDOW = KVGroup(1, 1, 8, window=4)
CROSS = KVGroup(1, 1, 8, cross_tokens=6)


def make(groups=(FULL,), num_blocks=None, **settings):
    sizes = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    return Scheduler(groups, num_blocks or [32] * len(groups), **sizes | settings)


def ints(values):
    return np.array(values, np.int32)


def test_a_batch_is_flat_int32_arrays():
    scheduler = make((FULL, WINDOW))
    scheduler.add(7, ints(range(10, 19)), max_tokens=2)
    scheduler.add(8, ints([1, 2]), max_tokens=5, stop_token_ids=[99])
    assert scheduler.schedule().admitted == [(7, 0), (8, 0)]
    assert scheduler.update([20, 3]) == []

    batch = scheduler.schedule()
    assert batch.sequences == batch.sample_sequences == [7, 8]
    assert batch.token_ids.tolist() == [20, 3]
    for positions in (batch.positions, batch.rotary_positions, batch.last_visible):
        assert positions.dtype == np.int32
        assert positions.tolist() == [9, 2]
    assert batch.query_starts.tolist() == [0, 1, 2]
    assert batch.sample_rows.tolist() == [0, 1]
    assert [slots.tolist() for slots in batch.slots] == [[9, 14], [9, 14]]
    assert batch.block_tables[0].tolist() == [[0, 1, 2], [3, -1, -1]]
    assert batch.block_tables[1].tolist() == [[-1, 1, 2], [3, -1, -1]]
    assert scheduler.update([21, 99]) == [(7, "length"), (8, "stop")]
    assert scheduler.schedule() is None


def test_an_overlapped_step_names_the_samples_of_the_one_before():
    scheduler = make()
    scheduler.add(0, ints([1]), max_tokens=9)
    scheduler.add(1, ints([2]), max_tokens=9)
    scheduler.schedule()
    assert scheduler.schedule().token_ids.tolist() == [-1, -2]
    assert scheduler.num_in_flight == 2
    with pytest.raises(ValueError, match="in flight"):
        scheduler.schedule()
    assert scheduler.update([-1, 5]) == [(0, "error")]
    assert scheduler.update([6, 7]) == []
    assert scheduler.schedule().token_ids.tolist() == [7]
    scheduler.restart()
    assert scheduler.schedule().token_ids.tolist() == [2, 5, 7]


def test_media_scores_and_position_axes_are_reported():
    scheduler = make(encoder_cache_rows=8, num_position_axes=2, max_num_batched_tokens=5)
    # Transposed, so not in row-major order.
    rotary = ints([[0, 1, 1, 2, 3, 3, 4], [0, 1, 2, 2, 3, 4, 5]]).T
    media = [(b"picture", ints([1, 2, 4, 5]), True)]
    options = {"media": media, "rotary_positions": rotary, "score_prompt": True}
    scheduler.add(3, ints(range(10, 17)), max_tokens=2, **options)

    first = scheduler.schedule()
    ((output, sequence, index),) = first.encoder_runs
    assert (sequence, index) == (3, 0)
    assert first.last_visible.tolist() == [0, 2, 2, 3]
    assert first.rotary_positions.tolist() == rotary[:4].tolist()
    assert (first.media_rows.tolist(), first.media_slices) == ([1, 2], [(output, 0, 2)])
    assert (first.score_targets.tolist(), first.score_runs) == ([11, 12, 13, 14], [(3, 1, 4)])
    scheduler.update([])

    second = scheduler.schedule()
    assert (second.encoder_runs, second.media_slices) == ([], [(output, 2, 4)])
    assert (second.score_rows.tolist(), second.score_runs) == ([0, 1], [(3, 5, 2)])
    scheduler.update([0])
    assert scheduler.schedule().rotary_positions.tolist() == [[6, 6]]
    scheduler.update([0])
    assert scheduler.reset_prefix_cache().evicted_outputs == [output]


def test_cross_attention_is_written_once_for_each_key():
    scheduler = make((FULL, CROSS))
    for sequence, key in enumerate([b"one", b"one", b"two"]):
        scheduler.add(sequence, ints([1, 2]), max_tokens=2, cross_key=key)
    batch = scheduler.schedule()
    runs = [(sequence, slots.tolist()) for sequence, slots in batch.cross_runs]
    assert runs == [(0, list(range(6))), (2, list(range(8, 14)))]
    assert batch.slots[1].size == 0
    assert batch.block_tables[1].tolist() == [[0, 1], [0, 1], [2, 3]]
    assert scheduler.abort_media(b"one") == [0, 1]
    assert scheduler.num_unfinished == 1


def test_idle_blocks_are_released_and_counted():
    scheduler = make()
    for sequence, salt in enumerate([None, None, "other"]):
        scheduler.add(sequence, ints(range(9)), max_tokens=1, cache_salt=salt)
        assert scheduler.schedule().admitted == [(sequence, 8 if sequence == 1 else 0)]
        assert scheduler.stats().kv_cache_usage == 3 / 32
        scheduler.update([0], now=10.0 * sequence)

    stats = scheduler.stats()
    assert (stats.used_blocks, stats.cached_blocks, stats.resident_blocks) == ([0], [4], [5])
    assert (stats.prefix_cache_hits, stats.prefix_cache_queries) == (8, 27)
    assert (stats.prompt_tokens, stats.generation_tokens) == (27, 3)
    assert scheduler.idle_since == 10.0
    assert scheduler.release_idle(10.0).blocks[0].tolist() == [0, 1]
    assert scheduler.reset_prefix_cache().blocks[0].tolist() == [2, 3, 4]
    assert scheduler.idle_since is None


def test_blocks_needed_follows_the_kind_of_group():
    sizes = {"block_size": 4, "num_tokens": 64, "max_num_batched_tokens": 8}
    assert [blocks_needed(group, **sizes) for group in (FULL, WINDOW, CROSS)] == [16, 4, 2]
    assert blocks_needed(WINDOW, num_seqs=10, **sizes) == 24


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "empty"),
        ([-1], {}, "below 0"),
        ([1] * 64, {}, "max_model_len"),
        ([1], {"max_tokens": -1}, "outside the range"),
        ([1], {"max_tokens": 40}, "KV blocks"),
        ([1], {"priority": 2**70}, "outside the range"),
        ([1], {"stop_token_ids": [-5]}, "outside the range"),
        ([1], {"cache_salt": "\ud800"}, "surrogate"),
        ([1], {"cross_key": b"audio"}, "cross-attention"),
        ([1], {"rotary_positions": ints([0, 1])}, "rotary_positions"),
        ([1, 1], {"media": [(b"k", ints([1, 0]), False)]}, "must rise"),
        ([1, 1], {"media": [(b"k", ints([0, 1]), False)]}, "encoder cache"),
    ],
)
def test_a_bad_request_is_a_value_error_and_queues_nothing(prompt, options, cause):
    scheduler = make(num_blocks=[4], encoder_cache_rows=1)
    with pytest.raises(ValueError, match=cause):
        scheduler.add(0, ints(prompt), **{"max_tokens": 1} | options)
    assert scheduler.num_unfinished == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"block_size": 0}, "block_size"),
        ({"mixed_prefill_tokens": 0}, "mixed_prefill_tokens"),
        ({"num_blocks": [2**30]}, "num_blocks"),
        ({"max_cached_blocks": [1, 1]}, "each KV group"),
        ({"max_num_seqs": 17}, "cover max_num_seqs"),
        ({"enable_chunked_prefill": False}, "cover max_model_len"),
    ],
)
def test_a_bad_setting_is_a_value_error(settings, cause):
    with pytest.raises(ValueError, match=cause):
        make(**settings)
