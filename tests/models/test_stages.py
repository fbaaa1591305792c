"""Encoders, cut for other requests' steps. tests/media checks that the bits stay the same."""

import pytest

from snugllm.config import EngineArgs, load_model_config
from snugllm.graph import ops
from snugllm.graph.stages import stages_of
from snugllm.models import build_model


@pytest.mark.parametrize(
    "family", ["smolvlm", "gemma3", "internvl", "qwen2_5_vl", "qwen3_vl", "whisper"]
)
def test_no_stage_holds_more_than_half_a_layer(tiny, family):
    config = load_model_config(EngineArgs(model=str(tiny(family))))
    model = build_model(config, modalities=frozenset({"image", "audio"}))
    [(name, whole)] = model.encoders.items()
    num_layers = sum(isinstance(op, ops.Attention) for op in whole.ops)
    stages = stages_of(model, name).values()
    assert len(stages) > 2 * num_layers
    assert max(sum(isinstance(op, ops.Attention) for op in each.ops) for each in stages) == 1
