import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="session")
def pool():
    processes = Pool(3)
    yield processes
    processes.close()


@pytest.fixture
def pooled(pool, monkeypatch):
    """Engines take their ranks from processes that have already imported torch."""
    monkeypatch.setattr("snugllm.distributed.start_local", pool.crew)
