"""The CUDA path on fake tensors, which have a device and a shape but no contents.

Reading one raises, as do a shape that depends on contents and an op that mixes devices. torch.cuda
is replaced by mocks that keep its signatures.
"""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from snugllm.backends.interface import Scoring, Step
from snugllm.backends.torch import footprint
from snugllm.backends.torch.backend import TorchBackend
from snugllm.backends.torch.devices import CudaDevice
from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.ops import elementwise
from snugllm.config.compilation import CompilationConfig
from snugllm.errors import ConfigError
from snugllm.graph.weights import WeightFormat
from tests.torch_backend.rig import FORMATS, SETTINGS, batch, loaded, sampling, trace

EVERY_OPTION = {
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "min_tokens": 4,
    "stop_token_ids": [2],
    "logit_bias": {7: 1.0},
    "allowed_token_ids": [2, 7, 8],
    "bad_words": [[7, 8]],
    "num_logprobs": 2,
}


class Audit(TorchDispatchMode):
    """Adds to `events` each op that touches both the host and the device."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        if {each.device.type for each in tensors} == {"cpu", "cuda"}:
            waits = not ((kwargs or {}).get("non_blocking") or args[-1] is True)
            self.events.append(f"{'blocking ' * waits}copy to {tree_leaves(result)[0].device.type}")
        return result


@pytest.fixture
def cuda(monkeypatch):
    """`events` lists copies, waits, captures and replays. `opener` opens the fake GPU."""
    events, launches, fake = [], [], FakeTensorMode(allow_non_fake_inputs=True)

    def patch(name, **behaviour):
        stand_in = mock.create_autospec(getattr(torch.cuda, name), **behaviour)
        monkeypatch.setattr(torch.cuda, name, stand_in)
        return stand_in

    def note(event):
        return lambda *_, **__: events.append(event)

    def launcher(function, grid):
        def launch(*args, **kwargs):
            assert all(type(extent) is int and extent > 0 for extent in grid)
            tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            assert {str(each.device) for each in tensors} == {"cuda:0"}
            launches.append((function.__name__, grid))

        return launch

    class FakeCuda(CudaDevice):
        def __init__(self, settings):
            # Only here: fake tensors would start the driver if they believed this.
            with mock.patch.object(torch.cuda, "is_available", return_value=True):
                super().__init__(settings)

        @contextmanager
        def active(self):
            with super().active(), fake, Audit(events):
                yield

        def staging(self, num_words):
            # A fake tensor has no memory for numpy to fill.
            pinned = super().staging(num_words)
            pinned.numpy = lambda: np.empty(num_words, np.int32)
            return pinned

    mocks = SimpleNamespace(events=events, launches=launches, opener=FakeCuda)
    for name in ("device", "stream", "Stream", "graph_pool_handle", "empty_cache", "cudart"):
        setattr(mocks, name, patch(name))
    mocks.cudart.return_value.cudaHostRegister.return_value = 0
    mocks.capability = patch("get_device_capability", return_value=(8, 0))
    patch("device_count", return_value=1)
    patch("memory_reserved", return_value=0)
    patch("synchronize", side_effect=note("wait"))
    patch("Event").return_value.synchronize.side_effect = note("wait")
    patch("CUDAGraph").return_value.replay.side_effect = note("replay")
    mocks.graph = patch("graph")
    mocks.graph.return_value.__enter__.side_effect = note("capture begins")
    mocks.graph.return_value.__exit__.side_effect = note("capture ends")
    monkeypatch.setattr(launching, "capability", lambda _: (8, 0))
    monkeypatch.setattr(JITFunction, "__getitem__", launcher)
    return mocks


def on_gpu(cuda, model, sizes, *forms, mode=None, graph_mode=None, **changes):
    options = {"device": "cuda", "dtype": "bfloat16", "kv_type": "bfloat16", **changes}
    compilation = CompilationConfig(mode, graph_mode, sizes)
    return loaded(model, *forms, opener=cuda.opener, compilation=compilation, **options)


def during_capture(events):
    return events[events.index("capture begins") + 1 : events.index("capture ends")]


@pytest.mark.parametrize(
    ("family", "modalities", "forms", "kv_type"),
    [
        ("gemma3", ["image"], [WeightFormat("bfloat16")], "bfloat16"),
        ("qwen2_5_vl", ["image"], list(FORMATS.values()), "int8"),
        ("gpt_oss", [], [WeightFormat("bfloat16"), *FORMATS.values()], "bfloat16"),
        ("whisper", ["audio"], [FORMATS["int4 reordered"]], "fp8_e4m3"),
    ],
)
def test_the_decoder_is_safe_to_capture(cuda, tiny, family, modalities, forms, kv_type):
    modes = {"mode": "VLLM_COMPILE", "graph_mode": "FULL_AND_PIECEWISE"}
    on_gpu(cuda, trace(tiny(family), modalities=modalities), [2], *forms, kv_type=kv_type, **modes)
    starts = [at for at, each in enumerate(cuda.events) if each == "capture begins"]
    assert [cuda.events[at + 1] for at in starts] == ["capture ends"] * 6
    assert {"_decode", "_prefill", "_norm"} <= dict(cuda.launches).keys()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x * x.max().item(), "_local_scalar_dense"),
        (lambda x: x + x.nonzero().sum(), "nonzero"),
        (lambda x: x + torch.ones(x.shape), "device"),
    ],
    ids=["a read", "a shape from contents", "a host tensor"],
)
def test_faults_are_caught(cuda, tiny, monkeypatch, fault, message):
    monkeypatch.setattr(elementwise, "activate", lambda x, _: fault(x))
    with pytest.raises(RuntimeError, match=message):
        on_gpu(cuda, trace(tiny()), [2])


def test_graphs_are_captured_largest_first_in_one_pool(cuda, tiny):
    on_gpu(cuda, trace(tiny(num_hidden_layers=1)), [1, 2, 4])
    rehearsal, *sizes = [grid[0] for name, grid in cuda.launches if name == "_write_kv"]
    assert (rehearsal, sizes) == (
        SETTINGS.max_num_batched_tokens,
        [1, 2, 3, 5, 9, 17, 33, 65, 4, 4, 2, 2, 1, 1],
    )
    cuda.graph_pool_handle.assert_called_once()
    pools = [call.kwargs["pool"] for call in cuda.graph.call_args_list]
    assert pools == [cuda.graph_pool_handle.return_value] * 3


def test_a_step_is_one_upload_and_never_waits(cuda, tiny):
    model = trace(tiny(num_hidden_layers=1))
    backend = on_gpu(cuda, model, [4])
    assert backend.overlaps
    for sequence, options in enumerate([EVERY_OPTION, {}, {"temperature": 1, "top_p": 0.5}]):
        backend.add_sequence(sequence, sampling([5, 6], **options))
    first = batch({0: (0, [5, 6]), 1: (0, [5]), 2: (0, [5])}, model.kv_groups)
    scoring = Scoring(*np.array([[0], [6], [1]], np.int32))
    second = batch({0: (2, [-1]), 1: (1, [-2]), 2: (1, [-3])}, model.kv_groups)
    steps = (Step(first, scoring=scoring), Step(second, token_masks={1: np.ones(16, np.int32)}))
    for step, expected in zip(steps, (["copy to cuda"], ["copy to cuda", "replay"]), strict=True):
        cuda.events.clear()
        backend.submit(step)
        assert [event for event in cuda.events if event != "copy to cpu"] == expected


def test_offloaded_weights_are_pinned_and_copied_in_the_graph(cuda, tiny):
    backend = on_gpu(cuda, trace(tiny()), [1], offload_bytes=20_000)
    runtime = cuda.cudart.return_value
    # The first layer's attention: q, k and v as one matrix, then its output.
    assert [call.args[1] for call in runtime.cudaHostRegister.call_args_list] == [16384, 8192]
    assert during_capture(cuda.events) == ["copy to cuda"] * 2
    backend.close()
    assert runtime.cudaHostUnregister.call_count == 2


def test_running_out_of_memory_is_explained(cuda, tiny, monkeypatch):
    monkeypatch.setattr(elementwise, "gate", mock.Mock(side_effect=torch.OutOfMemoryError()))
    with pytest.raises(ConfigError, match=r"cuda:0 ran out of memory.*gpu_memory_utilization"):
        on_gpu(cuda, trace(tiny()), [1])
    cuda.empty_cache.assert_called()


def test_working_space_is_taken_once_and_again_after_a_trim(cuda, tiny):
    model = trace(tiny(num_hidden_layers=1))
    backend = on_gpu(cuda, model, [1])
    step = Step(batch({0: (0, [5, 6])}, model.kv_groups, unsampled=[0]))
    block = mock.call((footprint.working_bytes(model, backend._settings),), torch.uint8)
    with mock.patch.object(backend._device, "empty", wraps=backend._device.empty) as empty:
        for expected in (1, 2):
            backend.submit(step)
            backend._loaded.readout = None  # Fake results cannot be read.
            backend.submit(step)
            assert empty.call_args_list.count(block) == expected
            backend._loaded.readout = None
            backend.trim()


def test_an_unusable_gpu_is_explained(cuda, tiny, monkeypatch):
    settings = replace(SETTINGS, device="cuda", dtype="bfloat16")
    with pytest.raises(ConfigError, match="cuda:1 does not exist"):
        cuda.opener(replace(settings, device="cuda:1"))
    cuda.capability.return_value = (7, 5)
    with pytest.raises(ConfigError, match='dtype="float16"'):
        cuda.opener(settings)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match='device="cpu"'):
        TorchBackend(trace(tiny()), settings)
