import numpy as np
import pytest

from snugllm import LLM, SamplingParams
from tests.checkpoints import FULL_SIZE
from tests.weights.decoding import (
    assert_ranks_hold_slices,
    choose_formats,
    expand,
    opened,
    read_weights,
    trace,
)

GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True}
FORMATS = [
    *({"dtype": each} for each in ("float32", "float16", "bfloat16")),
    *({"quantization": each} for each in ("int8", "int4", "fp8")),
    {"hf_overrides": {"quantization_config": GPTQ}},
]


@pytest.mark.parametrize("arguments", FORMATS, ids=str)
def test_dummy_weights_are_well_scaled_and_the_same_at_any_rank_count(tiny, arguments):
    folder = tiny("llama", intermediate_size=384)
    for name, values in read_weights(folder, load_format="dummy", **arguments).items():
        if values.ndim == 1:
            assert abs(values.mean() - 1) < 0.1, name
        else:
            assert 0.7 < np.linalg.norm(values, axis=1).mean() < 1.3, name
            assert len(np.unique(values, axis=0)) == len(values), name
    for size in (2, 3):
        assert_ranks_hold_slices(folder, size, load_format="dummy", **arguments)


def test_dummy_weights_need_only_the_config():
    folder, arguments = FULL_SIZE / "Llama-3.1-8B-Instruct", {"quantization": "int4"}
    with opened(folder, load_format="dummy", **arguments) as (model, reader):
        assert reader.formats == choose_formats(*trace(folder, **arguments))
        spec = model.weights["model.layers.31.self_attn.k_proj.weight"]
        assert np.isfinite(expand(reader, spec)).all()
        assert reader.bytes_read == 0


@pytest.mark.parametrize("arguments", FORMATS, ids=str)
def test_a_deep_dummy_model_gives_finite_and_distinct_logprobs(tiny, arguments):
    overrides = {"num_hidden_layers": 40, **arguments.get("hf_overrides", {})}
    arguments = {**arguments, "hf_overrides": overrides, "max_model_len": 32}
    with LLM(tiny("llama"), load_format="dummy", **arguments) as llm:
        (result,) = llm.generate("Hello", SamplingParams(max_tokens=1, temperature=0, logprobs=5))
    logprobs = {each.logprob for each in result.outputs[0].logprobs[0].values()}
    assert len(logprobs) == 5 and all(-7 < each < -1 for each in logprobs)
