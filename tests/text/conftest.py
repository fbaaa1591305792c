import pytest

from snugllm.config import EngineArgs, load_model_config
from snugllm.text.tokenizer import load_tokenizer


@pytest.fixture
def open_tokenizer():
    def open_(folder, **arguments):
        args = EngineArgs(model=folder, **arguments)
        return load_tokenizer(args, load_model_config(args))

    return open_
