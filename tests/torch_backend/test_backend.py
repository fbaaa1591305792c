"""The backend on torch's CPU device, driven directly."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from snugllm.backends.interface import Scoring, Step
from snugllm.backends.torch import footprint
from snugllm.backends.torch.storage import matrix
from snugllm.config.compilation import CompilationConfig
from snugllm.errors import EngineError
from snugllm.graph.footprint import kv_bytes_per_token
from snugllm.graph.weights import WeightFormat
from tests.torch_backend.operands import quantized_matrix
from tests.torch_backend.rig import (
    FORMATS,
    SETTINGS,
    batch,
    dummy_weights,
    generate,
    loaded,
    prompts_of,
    sampling,
    trace,
)

WORK = (prompts_of(70, 1, 9, 30, 2), [3, 8, 5, 8, 6])


@pytest.fixture(scope="module")
def model(tiny):
    return trace(tiny("gemma3_text"))


def assert_same(found, expected, tolerance=1e-4):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights_mean_what_their_slabs_say(name, monkeypatch):
    monkeypatch.setattr(matrix, "PLAIN_WEIGHTS", 1000)
    weight, expected = quantized_matrix(FORMATS[name], 35, 203)
    assert weight.values.dtype == torch.uint8
    x = torch.linspace(-1, 1, 406).view(2, 203)
    torch.testing.assert_close(matrix.quantized_matmul(x, weight), x @ expected.T)
    rows = weight.look_up(torch.tensor([34, 0]), torch.float32)
    stored = rows if weight.order is None else rows[:, weight.order]
    torch.testing.assert_close(stored, expected[[34, 0]])


def test_overlapped_steps_equal_steps_read_at_once(model):
    options = [
        {"temperature": 1.0, "seed": 3},
        {"frequency_penalty": 2.0, "allowed_token_ids": [5, 6, 7]},
        {"allowed_token_ids": [5, 6], "bad_words": [[5, 5], [6, 6]]},
        {"min_tokens": 3, "stop_token_ids": [9], "logit_bias": {9: 100.0}},
        {"num_logprobs": None},
    ]
    expected = generate(loaded(model), model, *WORK, options)
    assert expected[0][2] in ([5, 6, 5, 6, 5], [6, 5, 6, 5, 6])
    assert expected[0][3].index(9) == 3
    assert_same(generate(loaded(model), model, *WORK, options, overlap=True), expected)


def test_compiled_equals_plain_and_batch_size_never_recompiles(tiny, monkeypatch, tmp_path):
    from torch._dynamo.backends.debugging import aot_eager
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, compile_function = CompileCounterWithBackend(aot_eager), torch.compile

    def compile_counted(function, dynamic, options):
        # Inductor needs seconds for each function, so it gets one, and the rest are only traced.
        if function.__name__ == "rope":
            return compile_function(function, dynamic=dynamic, options=options, fullgraph=True)
        return compile_function(function, dynamic=dynamic, backend=counter, fullgraph=True)

    monkeypatch.setattr(torch, "compile", compile_counted)
    model = trace(tiny("qwen3", num_hidden_layers=1))
    backend = loaded(model, compilation=CompilationConfig(mode=3))
    generate(backend, model, prompts_of(5, 6), [1, 1])
    assert counter.frame_count >= 4
    with torch.compiler.set_stance("fail_on_recompile"):
        found = generate(backend, model, *WORK)
    assert_same(found, generate(loaded(model), model, *WORK))


@pytest.mark.parametrize("offload_bytes", [0, 30_000, 1 << 30])
def test_weights_take_what_was_planned(tiny, offload_bytes):
    model = trace(tiny("qwen2"))
    forms = [WeightFormat("bfloat16"), *FORMATS.values()]
    planned = footprint.weight_bytes(
        model, dummy_weights(model, *forms).formats, "float32", offload_bytes
    )
    backend = loaded(model, *forms, offload_bytes=offload_bytes)
    assert backend.memory_usage()["weights_bytes"] == planned.resident
    if offload_bytes == 30_000:
        assert offload_bytes <= planned.offloaded < offload_bytes + planned.in_transit
    assert_same(generate(backend, model, *WORK), generate(loaded(model, *forms), model, *WORK), 0)


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.num_bytes = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves(args) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in given | set(self.live):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.num_bytes = max(self.num_bytes, sum(self.live.values()))
        return result


def test_a_full_step_stays_within_its_estimate(tiny):
    model = trace(tiny(vocab_size=512, hidden_size=256, intermediate_size=896))
    backend = loaded(model, dtype="bfloat16", kv_type="bfloat16", logits_rows=1)
    backend.add_sequence(0, sampling())
    rows = np.arange(79, dtype=np.int32)
    step = Step(batch({0: (0, [5] * 80)}, model.kv_groups), scoring=Scoring(rows, rows, rows % 3))
    with Peak() as peak:
        assert len(backend.submit(step)().scores) == 79
    estimate = footprint.activation_bytes(model.decoder, {"tokens": 80, "outputs": 80}, "bfloat16")
    assert 0.5 * estimate < peak.num_bytes < estimate


def test_the_sampler_stays_within_its_estimate(tiny):
    model = trace(tiny(vocab_size=20_000))
    backend = loaded(model, logits_rows=8)
    for sequence in range(8):
        options = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "num_logprobs": 5}
        backend.add_sequence(sequence, sampling(allowed_token_ids=[5, 6], **options))
    with Peak() as peak:
        backend.submit(Step(batch(dict.fromkeys(range(8), (0, [5])), model.kv_groups)))
    estimate = footprint.logits_bytes(model, 8, "float32")
    assert 0.4 * estimate < peak.num_bytes < estimate


@pytest.mark.parametrize("kv_type", ["float32", "int8"])
def test_kv_blocks_are_committed_on_use_and_given_back(tiny, kv_type):
    model = trace(tiny())
    backend = loaded(model, kv_type=kv_type)
    block_bytes = kv_bytes_per_token(model.kv_groups[0], kv_type) * SETTINGS.block_size
    assert backend.memory_usage()["kv_cache_bytes"] == 0
    prompts = batch({0: (0, [5] * 8), 1: (0, [6] * 72)}, model.kv_groups, unsampled=[0, 1])
    assert backend.submit(Step(prompts))().token_ids == []
    assert backend.memory_usage()["kv_cache_bytes"] == 20 * block_bytes

    backend.add_sequence(0, sampling(num_logprobs=2))
    step = Step(batch({0: (7, [5])}, model.kv_groups))
    before = backend.submit(step)().logprobs[0][1]
    backend.release_blocks(0, np.sort(prompts.block_tables[0][1]))
    assert backend.memory_usage()["kv_cache_bytes"] == 2 * block_bytes
    assert not backend._loaded.caches[0].layers[1].keys[int(prompts.block_tables[0][1, 9])].any()
    np.testing.assert_array_equal(backend.submit(step)().logprobs[0][1], before)


def test_unloading_frees_the_weights_and_loading_restores_them(model):
    backend = loaded(model)
    expected = generate(backend, model, *WORK)
    weights = weakref.ref(backend._loaded.weights)
    backend.unload()
    assert weights() is None
    assert not any(backend.memory_usage().values())
    with pytest.raises(EngineError, match="wake_up"):
        generate(backend, model, *WORK)
    backend.load(dummy_weights(model))
    assert_same(generate(backend, model, *WORK), expected, 0)
    backend.close()
    backend.close()
