"""`LLM(backend="torch", device="cpu")` against the native backend and transformers."""

import numpy as np
import pytest
import torch
import transformers

from snugllm import SamplingParams
from snugllm.backends.torch.backend import TorchBackend
from tests import checkpoints
from tests.models import oracle
from tests.models.test_internvl import as_transformers_model
from tests.torch_backend import prompts
from tests.torch_backend.rig import KV_TYPES, prompts_of


def answer(folder, prompt, **arguments):
    with oracle.engine(folder, **arguments) as llm:
        assert llm.memory_plan.backend == arguments.get("backend", "native")
        return oracle.greedy(llm, prompt, prompt_logprobs=3)


def transformers_logprobs(folder, family, output):
    if family in prompts.TEXT_FAMILIES:
        return oracle.reference_logprobs(oracle.reference_model(folder), output)
    if family in prompts.TOWERLESS:
        load = transformers.AutoModelForImageTextToText.from_pretrained
        return oracle.reference_logprobs(load(folder, dtype=torch.float32).eval(), output)
    if family == "whisper":
        model = oracle.reference_model(folder, transformers.AutoModelForSpeechSeq2Seq)
        extract = transformers.AutoFeatureExtractor.from_pretrained(folder)
        features = extract(prompts.AUDIO, sampling_rate=16_000, return_tensors="pt")
        return oracle.reference_logprobs(model, output, "decoder_input_ids", **features)
    if family == "internvl":
        pixels = np.array(prompts.IMAGE.resize((64, 64))) / 255
        pixels -= transformers.image_utils.IMAGENET_DEFAULT_MEAN
        pixels /= transformers.image_utils.IMAGENET_DEFAULT_STD
        tile = torch.from_numpy(pixels).float().permute(2, 0, 1)[None]
        return oracle.reference_logprobs(as_transformers_model(folder), output, pixel_values=tile)
    load = transformers.AutoProcessor.from_pretrained
    process = load(folder) if family == "fuyu" else oracle.reference_processor(folder)
    options = {"return_tensors": "pt", **prompts.OPTIONS.get(family, {})}
    inputs = process(text=prompts.IMAGE_TEXTS[family], images=[prompts.IMAGE], **options)
    model = oracle.reference_model(folder, transformers.AutoModelForImageTextToText)
    return oracle.reference_logprobs(model, output, **inputs)


def test_every_family_is_listed():
    assert set(prompts.FAMILIES) == set(checkpoints.FAMILIES)


@pytest.mark.parametrize("family", prompts.FAMILIES)
def test_matches_native_and_transformers(tiny, family):
    folder, prompt = tiny(family), prompts.prompt_for(family)
    output = answer(folder, prompt, backend="torch")
    oracle.assert_agrees(output, transformers_logprobs(folder, family, output))
    native = prompts.reported(answer(folder, prompt))
    assert prompts.reported(output) == pytest.approx(native, abs=1e-3)


def prompt_scores(folder, **arguments):
    """The logprobs of the prompt's own tokens, which near-ties cannot reorder."""
    output = answer(folder, prompts.prompt_for("llama"), **arguments)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([row[token].logprob for token, row in pairs])


@pytest.mark.parametrize(
    "arguments",
    [
        *({"kv_cache_dtype": kv_type} for kv_type in KV_TYPES[1:]),
        *({"quantization": method} for method in ("int8", "int4", "fp8")),
    ],
    ids=str,
)
def test_rounds_as_the_native_backend_does(tiny, arguments):
    """The two agree with each other much better than either does with float32."""
    folder = tiny()
    native, exact = prompt_scores(folder, **arguments), prompt_scores(folder)
    found = prompt_scores(folder, backend="torch", **arguments)
    # The native backend rounds the activations of integer products too, and torch does not.
    share = 1.0 if arguments == {"quantization": "int8"} else 0.3
    assert np.abs(found - native).mean() < share * np.abs(native - exact).mean()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_16_bit_activations_stay_close(tiny, dtype, tolerance):
    found = prompt_scores(tiny(), backend="torch", dtype=dtype)
    assert 0 < np.abs(found - prompt_scores(tiny())).mean() < tolerance


def test_the_engine_overlaps_and_preempts_without_changing_an_answer(tiny, monkeypatch):
    requests = [{"prompt_token_ids": each} for each in prompts_of(40, 3, 60, 17, 25)]
    options = {"n": 2, "temperature": 0.3, "top_k": 3, "frequency_penalty": 1.0}
    params = [SamplingParams(seed=i, max_tokens=10 + 6 * i, **options) for i in range(5)]

    def run(**arguments):
        sizes = {"max_num_seqs": 6, "max_model_len": 96, **arguments}
        with oracle.engine(tiny(), backend="torch", **sizes) as llm:
            outputs = llm.generate(requests, params, use_tqdm=False)
            (preempted,) = [each.value for each in llm.get_metrics() if "preempt" in each.name]
        return [list(each.token_ids) for output in outputs for each in output.outputs], preempted

    expected, _ = run()
    monkeypatch.setattr(TorchBackend, "overlaps", True)
    found, preempted = run(num_gpu_blocks_override=8)
    assert preempted > 0
    assert found == expected
