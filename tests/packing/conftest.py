import pytest

from snugllm.engine import weight_keeper
from snugllm.memory import paging
from snugllm.weights.packed.cache import WeightCache


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty one, in which tiny models count as large."""
    monkeypatch.setenv("SNUGLLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_keeper, "SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(paging, "LARGE_TABLE_BYTES", 0)
    return WeightCache()


@pytest.fixture(scope="session")
def mixture(tiny):
    """Its experts outweigh all that loading takes beside them."""
    sizes = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 3}
    return tiny("mixtral", **sizes, num_local_experts=16, tie_word_embeddings=False)
