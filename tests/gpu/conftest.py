"""What only a GPU can show. `benches/gpu.py` runs this folder."""

from pathlib import Path

import pytest
import torch

from tests.adapters.conftest import trained
from tests.gguf.conftest import wide
from tests.speculation.conftest import eager, foresee, metric

__all__ = ["eager", "foresee", "metric", "trained", "wide"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    needs_one = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.gpu)
            item.add_marker(needs_one)
