import pytest

from tests.gguf.files import converted


@pytest.fixture(scope="session")
def llama(tiny):
    """The keys and tensors of the tiny Llama."""
    return converted(tiny("llama"), "llama")


@pytest.fixture(scope="session")
def wide(tiny):
    """One whose rows are whole blocks of 256, on two ranks too."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 128}
    return converted(tiny("llama", **sizes, num_attention_heads=4, num_key_value_heads=2), "llama")
