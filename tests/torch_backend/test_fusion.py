"""Which ops are joined. elementwise_cases.py has the kernel, and replay_cases.py whole models."""

import pytest

from snugllm.backends.torch.ops.fusion import PrepareHeads, fused
from snugllm.graph.ops import Rope, WriteKV
from tests.torch_backend.rig import trace


@pytest.mark.parametrize(
    ("family", "num_gains"),
    [("llama", 0), ("qwen3", 2), ("gemma3_text", 2), ("qwen3_5_text", 2), ("fuyu", 0)],
)
def test_heads_take_one_op_with_the_norms_that_it_can_do(tiny, family, num_gains):
    decoder = trace(tiny(family)).decoder
    ops = fused(decoder).ops
    joined = [op for op in ops if isinstance(op, PrepareHeads)]
    assert len(joined) == sum(isinstance(op, WriteKV) for op in decoder.ops) > 0
    assert {len(op.gains) for op in joined} == {num_gains}
    assert not any(isinstance(op, Rope | WriteKV) for op in ops)
    assert fused(decoder).weights.keys() == decoder.weights.keys()
