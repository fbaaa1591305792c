import json

import pytest

from tests.checkpoints import write_checkpoint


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
