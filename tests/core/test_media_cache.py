from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from snugllm._native import MediaCache, media_key


def put(cache, key, num_bytes, header=b""):
    payload = cache.reserve(num_bytes, header)
    if payload is not None:
        payload[:] = key[0]
        cache.commit(key, payload)
    return payload


def test_a_payload_comes_back_read_only_and_uncopied():
    cache = MediaCache(10_000)
    written = put(cache, b"a", 1000, b"header")
    payload, header = cache.get(b"a")
    assert (payload.tobytes(), header) == (b"a" * 1000, b"header")
    assert np.shares_memory(payload, written)
    for view in (payload, written):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.setflags(write=True)
    assert cache.get(b"b") is None
    assert b"a" in cache
    assert (cache.stats().hits, cache.stats().misses) == (1, 1)


def test_any_view_pins_its_entry_and_outlives_the_cache():
    cache = MediaCache(3000)
    put(cache, b"a", 2000)
    view = cache.get(b"a")[0].reshape(20, 100)[3:].view(np.uint16)
    assert put(cache, b"b", 2000) is None
    cache.clear()
    assert b"a" not in cache
    assert put(cache, b"b", 2000) is None
    del cache
    assert set(view.tobytes()) == set(b"a")


def test_room_comes_back_when_a_reservation_is_dropped():
    cache = MediaCache(3000)
    payload = cache.reserve(2000)
    assert cache.reserve(2000) is None
    del payload
    assert cache.stats().used_bytes == 0
    assert cache.reserve(2**64 - 1) is None


def test_commit_takes_a_reserved_array_once():
    cache = MediaCache(3000)
    for array in (put(cache, b"a", 10), np.zeros(10, np.uint8), cache.get(b"a")[0]):
        with pytest.raises(ValueError, match="from reserve"):
            cache.commit(b"b", array)


def test_threads_never_pass_the_cap_or_see_anothers_bytes():
    cache = MediaCache(50_000)

    def work(seed):
        for byte in np.random.default_rng(seed).integers(1, 30, 300).tolist():
            key = bytes([byte])
            found = cache.get(key)
            payload = found[0] if found else put(cache, key, 500 * byte)
            assert payload is None or payload.tobytes() == key * 500 * byte
            assert cache.stats().used_bytes <= 50_000

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert cache.stats().evictions > 0
    cache.shrink(0)
    assert cache.stats().used_bytes == 0


def test_a_key_covers_content_and_boundaries():
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    assert media_key(pixels, b"x") == media_key(pixels.tobytes(), b"x")
    assert media_key(b"ab", b"c") != media_key(b"a", b"bc")
    # BLAKE3's published hash of the empty input.
    assert media_key().hex().startswith("af1349b9f5f9a1a6a0404dea36dcc949")
    with pytest.raises(ValueError, match="C-contiguous"):
        media_key(pixels.T)
