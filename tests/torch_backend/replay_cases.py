"""Graphs without a GPU: a decode step's ops and kernel launches are recorded, then replayed.

Like a CUDA graph, a recording keeps the tensors and the Python values that it was made with. So
whatever was frozen at capture gives a wrong answer on later steps. Needs TRITON_INTERPRET=1.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from snugllm.backends.interface import Step
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.kernels import lookup, paged_attention
from snugllm.backends.torch.step import graphs, rooms
from snugllm.config.compilation import CompilationConfig
from tests.torch_backend.rig import FORMATS, batch, generate, loaded, prompts_of, sampling, trace


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, kept in self.calls:
            fresh = op(*args, **kwargs)
            for old, new in zip(tree_leaves(kept), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Recorder(Device):
    def __init__(self, settings):
        super().__init__(settings)
        self.recordings, self.replayed = [], []

    def capture(self, run):
        recording, interpret = Recording(), InterpretedFunction.run

        def launch(*args, **kwargs):
            recording.calls.append((interpret, args, kwargs, None))
            with _disable_current_modes():
                interpret(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch, recording:
            patch.setattr(InterpretedFunction, "run", launch)
            run()
        launches = (call for call in recording.calls if call[0] is interpret)
        (size,) = {it["grid"][0] for _, args, it, _ in launches if args[0] is lookup._embed}
        self.recordings.append(size)

        def replay():
            self.replayed.append(size)
            recording.replay()

        return replay


class Plain(Device):
    def __init__(self, settings):
        super().__init__(settings)
        self.runs_triton = False


@pytest.fixture(autouse=True)
def few_shares(monkeypatch):
    monkeypatch.setattr(paged_attention, "_MOST_SPLITS", 1)


def with_graphs(model, sizes, *forms, cudagraph_mode=None, **changes):
    compilation = CompilationConfig("VLLM_COMPILE", cudagraph_mode, sizes)
    return loaded(model, *forms, opener=Recorder, compilation=compilation, **changes)


def test_replay_equals_plain_ops_as_the_batch_shrinks(tiny):
    model = trace(tiny("mistral", num_key_value_heads=1, num_attention_heads=2, sliding_window=6))
    forms = (FORMATS["int4"], FORMATS["fp8"])
    work = (model, prompts_of(3, 9, 2, 7, 4), [2, 6, 3, 5, 4])
    expected_tokens, expected = generate(loaded(model, *forms, opener=Plain), *work)

    backend = with_graphs(model, [1, 4], *forms)
    (cache,) = backend._loaded.caches
    assert backend._device.recordings == [4, 1]
    tokens, logprobs = generate(backend, *work, overlap=True)
    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    # The prefill and the step of five ran without a graph; then came four, three, two and one.
    assert backend._device.replayed == [4, 4, 4, 1]
    # Capture and padding wrote to the scratch block, and to no slot that is not a sequence's.
    written = cache.layers[0].vals.abs().sum((1, 3)) > 0
    assert written[160].tolist() == [True, False, False, False]
    assert written[:160].sum() == sum(map(len, work[1])) + sum(work[2]) - 5


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_replay_carries_recurrent_state_and_padding_touches_none(tiny, family):
    recurrent = "conv" if family == "lfm2" else "linear_attention"
    layers = {"num_hidden_layers": 2, "layer_types": [recurrent, "full_attention"]}
    model = trace(tiny(family, **layers))
    work = (model, prompts_of(3, 9, 1), [2, 5, 3])
    plain, backend = loaded(model, opener=Plain), with_graphs(model, [1, 4])
    expected_tokens, expected = generate(plain, *work)
    tokens, logprobs = generate(backend, *work, overlap=True)
    assert tokens == expected_tokens and backend._device.replayed == [4, 4, 1, 1]
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    states, wanted = (each._loaded.states.floats[:8] for each in (backend, plain))
    torch.testing.assert_close(states, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_replay_of_prompts_beside_decodes_and_short_runs(tiny, monkeypatch, family):
    monkeypatch.setattr(rooms, "_MIXED_ROWS", (8, 32))
    sizes = {"num_key_value_heads": 1, "num_attention_heads": 2, "num_hidden_layers": 2}
    if family == "qwen3_5_text":
        sizes["layer_types"] = ["linear_attention", "full_attention"]
    model = trace(tiny(family, **sizes))
    # Padded by a long sequence, by a short one and by none; then too many sequences for 8 rows.
    steps = [
        {0: 11, 1: 2},
        {0: 1, 2: 9, 1: 5, 3: 12},
        {3: 1, 1: 6, 0: 1},
        dict.fromkeys(range(7), 1),
    ]
    found = []
    for backend in (
        loaded(model, opener=Plain),
        with_graphs(model, [1], cudagraph_mode="FULL_AND_PIECEWISE"),
    ):
        positions, logprobs = [0] * 7, []
        for sequence in range(7):
            backend.add_sequence(sequence, sampling(num_logprobs=3))
        for counts in steps:
            chunks = {it: (positions[it], *prompts_of(count)) for it, count in counts.items()}
            result = backend.submit(Step(batch(chunks, model.kv_groups)))()
            logprobs += [each[1] for each in result.logprobs.values()]
            positions = [each + counts.get(at, 0) for at, each in enumerate(positions)]
        found.append(logprobs)
    assert backend._device.replayed == [32, 32, 8, 32]
    np.testing.assert_allclose(*found, atol=1e-4)


def test_a_replay_follows_each_step_s_own_routing(tiny):
    sizes = {"num_key_value_heads": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = trace(tiny("granite_moe", num_hidden_layers=1, **sizes))
    work = (model, prompts_of(3, 2, 4), [4, 3, 4])
    expected_tokens, expected = generate(loaded(model, FORMATS["int4"], opener=Plain), *work)
    backend = with_graphs(model, [4], FORMATS["int4"])
    tokens, logprobs = generate(backend, *work)
    assert (tokens, backend._device.replayed) == (expected_tokens, [4, 4, 4])
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)


def test_a_frozen_input_is_caught(tiny, monkeypatch):
    model = trace(tiny("llama", num_hidden_layers=1))
    decode_into = graphs._decode_into

    def freezing(hidden, decode, inputs):
        with _disable_current_modes():
            frozen = inputs["paging.last_visible"].clone()
        decode_into(hidden, decode, {**inputs, "paging.last_visible": frozen})

    monkeypatch.setattr(graphs, "_decode_into", freezing)
    work = (model, prompts_of(6), [2])
    _, expected = generate(loaded(model, opener=Plain), *work)
    _, found = generate(with_graphs(model, [1]), *work)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-4)
    assert np.abs(found[1] - expected[1]).max() > 1e-2


def test_padding_beside_a_row_that_samples_nothing(tiny):
    model = trace(tiny("llama", num_hidden_layers=1))
    results = []
    for backend in (loaded(model, opener=Plain), with_graphs(model, [4])):
        backend.add_sequence(1, sampling(num_logprobs=3))
        step = Step(batch({0: (0, [5]), 1: (0, [9])}, model.kv_groups, unsampled=[0]))
        results.append(backend.submit(step)().logprobs[0])
    assert backend._device.replayed == [4]
    assert results[1][0].tolist() == results[0][0].tolist()
    np.testing.assert_allclose(results[1][1], results[0][1], atol=1e-4)
