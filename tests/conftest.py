import json
import os
import shutil
import signal

import pytest

from tests.checkpoints import write_checkpoint


def pytest_configure(config):
    """Where there is a GPU, a test that names no device would run on it."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A script's background job starts with SIGINT ignored, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGLLM_CACHE", str(tmp_path_factory.mktemp("weight_cache")))
        patch.setenv("SNUGLLM_CACHE_SIZE", "2GiB")
        yield


@pytest.fixture(autouse=True)
def disk_with_room(monkeypatch):
    """Plans for large models would otherwise depend on what is free on this machine."""
    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=1 << 40))


@pytest.fixture
def most_of_the_memory(tmp_path_factory):
    """Test files run side by side, and two models of this size would not fit."""
    from filelock import FileLock

    with FileLock(tmp_path_factory.getbasetemp().parent / "memory.lock"):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, seed=0, **config)` is a checkpoint's folder. Copy it before changing it."""
    folders = {}

    def folder_of(family="llama", **overrides):
        key = json.dumps([family, overrides], sort_keys=True)
        if key not in folders:
            folders[key] = write_checkpoint(tmp_path_factory.mktemp(family), family, **overrides)
        return folders[key]

    return folder_of
