import numpy as np
import pytest

from snugllm import LLM, SamplingParams
from snugllm.errors import ModelError
from snugllm.graph.footprint import weight_bytes
from tests.checkpoints import FULL_SIZE
from tests.weights.decoding import (
    assert_ranks_hold_slices,
    choose_formats,
    edited,
    expand,
    opened,
    read_weights,
    trace,
)

# The largest root-mean-square error, as a share of the weights'.
ERRORS = {
    "int8": 0.007,
    "int6": 0.025,
    "int5": 0.05,
    "int4": 0.1,
    "int3": 0.2,
    "fp8": 0.028,
    "fp8_per_channel": 0.028,
    "fp8_per_tensor": 0.028,
}
SHAPE = {"hidden_size": 160, "intermediate_size": 400}
MLP = "model.layers.0.mlp"
LARGE_MODELS = sorted(path.parent for path in FULL_SIZE.glob("*/config.json"))


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("method", ERRORS)
@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32"])
def test_every_matrix_is_quantized_and_stays_close(tiny, method, stored):
    folder = tiny("llama", torch_dtype=stored, **SHAPE)
    exact = read_weights(folder, dtype="float32")
    for name, values in read_weights(folder, quantization=method).items():
        error = relative_error(values, exact[name])
        assert error == 0 if values.ndim == 1 else 0 < error < ERRORS[method], name


@pytest.mark.parametrize("method", ["int8", "int5", "int4", "fp8", "fp8_per_tensor"])
def test_ranks_and_threads_change_no_code(tiny, method):
    folder = tiny("qwen2", **SHAPE)
    for size in (2, 3):
        assert_ranks_hold_slices(folder, size, quantization=method)
    threaded = read_weights(folder, quantization=method, num_threads=3)
    np.testing.assert_equal(threaded, read_weights(folder, quantization=method))


@pytest.mark.parametrize("method", ["fp8_per_tensor", "fp8_per_channel"])
def test_fp8_scales_bring_the_largest_weight_to_448(tiny, method):
    name = f"{MLP}.up_proj.weight"
    sizes = np.abs(read_weights(tiny("llama"), dtype="float32")[name])
    with opened(tiny("llama"), quantization=method) as (model, reader):
        (slab,) = reader.slabs(model.weights[name])
    peaks = sizes.max(axis=None if method == "fp8_per_tensor" else 1)
    np.testing.assert_allclose(slab.scales[:, 0], peaks / 448, rtol=1e-6)


def test_int4_spares_the_columns_that_should_meet_large_activations(tiny, tmp_path):
    with edited(tiny("llama", **SHAPE), tmp_path) as (_, tensors):
        tensors[f"{MLP}.up_proj.weight"][1][:, 5] *= 0.3
        tensors[f"{MLP}.gate_proj.weight"][1][77] *= 30
    exact, found = (
        read_weights(tmp_path, dtype="float32"),
        read_weights(tmp_path, quantization="int4"),
    )
    for name, column in ((f"{MLP}.gate_proj.weight", 5), (f"{MLP}.down_proj.weight", 77)):
        errors = np.square(found[name] - exact[name]).mean(axis=0)
        assert errors[column] < 0.1 * np.median(errors), name


@pytest.mark.parametrize("method", ["int8", "int4", "fp8", "fp8_per_tensor"])
def test_empty_rows_and_columns_stay_empty(tiny, tmp_path, method):
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors[f"{MLP}.gate_proj.weight"][1][:] = 0
        tensors[f"{MLP}.up_proj.weight"][1][:, 9] = 0
    exact, found = read_weights(tmp_path), read_weights(tmp_path, quantization=method)
    assert not found[f"{MLP}.gate_proj.weight"].any()
    for name in (f"{MLP}.up_proj.weight", f"{MLP}.down_proj.weight"):
        assert relative_error(found[name], exact[name]) < 1.1 * ERRORS[method]


@pytest.mark.parametrize("method", ["int8", "int4", "fp8", "fp8_per_tensor"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(tiny, tmp_path, method, value):
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors[f"{MLP}.up_proj.weight"][1][3, 3] = value
    with pytest.raises(ModelError, match=f"{MLP}.up_proj.weight .*cannot be quantized"):
        read_weights(tmp_path, quantization=method)


@pytest.mark.parametrize(("method", "share"), [("int8", 0.51), ("fp8", 0.51), ("int4", 0.3)])
@pytest.mark.parametrize("folder", LARGE_MODELS, ids=lambda path: path.name)
def test_large_models_shrink(folder, method, share):
    model, config, args = trace(folder, quantization=method)
    forms = choose_formats(model, config, args)
    size = sum(weight_bytes(model.weights[name], form) for name, form in forms.items())
    count = sum(np.prod(model.weights[name].shape, dtype=np.int64) for name in forms)
    small = folder.name.endswith(("0.8B", "2B", "3B-Instruct")) or "fuyu" in folder.name
    assert size < (share + 0.04 * (small and method == "int4")) * 2 * count


@pytest.fixture(scope="module")
def score():
    text = (
        "The river rises in the hills north of the town and flows south for ninety miles before "
        "it reaches the sea. In spring, when the snow melts, it often floods the fields on either "
        "bank, and farmers have learned to plant late. A stone bridge has crossed it since 1740."
    )

    def logprobs(**arguments):
        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=128, **arguments) as llm:
            (result,) = llm.generate(text, SamplingParams(max_tokens=1, prompt_logprobs=0))
        pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        return np.array([each[token].logprob for token, each in pairs])

    exact = logprobs()
    return lambda **arguments: np.abs(logprobs(**arguments) - exact).mean()


@pytest.mark.parametrize(
    ("method", "limit"), [("int8", 0.06), ("fp8", 0.2), ("int6", 0.15), ("int4", 0.4)]
)
def test_a_real_model_keeps_its_logprobs(score, method, limit):
    assert 0 < score(quantization=method) < limit


@pytest.mark.parametrize(
    ("family", "modality"),
    [
        *((each, "image") for each in ("gemma3", "qwen2_5_vl", "internvl", "fuyu")),
        ("whisper", "audio"),
    ],
)
def test_encoders_and_fused_projections_quantize(tiny, family, modality):
    folder, arguments = tiny(family), {"modalities": [modality], "dtype": "float32"}
    exact = read_weights(folder, **arguments)
    with opened(folder, quantization="int4", **arguments) as (model, reader):
        kinds = {
            form.kind
            for name, form in reader.formats.items()
            if model.weights[name].role == "encoder"
        }
        assert "int8" in kinds and "int4" not in kinds
        for name in reader.formats:
            assert relative_error(expand(reader, model.weights[name]), exact[name]) < 0.11, name
