import pytest

from snugllm.engine.speculation import speculator
from tests.engine.conftest import metric, prompts, start

__all__ = ["metric", "prompts", "start"]


class FreeRows:
    """A step so slow that neither its rows nor any drafting count."""

    def __call__(self, num_rows):
        return 1e9

    def with_drafts(self, num_rows, num_drafts):
        return 1e9

    def record(self, *step):
        pass


@pytest.fixture
def eager(monkeypatch):
    """Every draft is verified, whatever this machine's timings say."""
    monkeypatch.setattr(speculator, "StepCosts", FreeRows)
    monkeypatch.setattr(speculator, "_MARGIN", 1.0)
