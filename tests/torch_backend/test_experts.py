"""Routing on the torch backend, and that the grouped product compiles."""

import numpy as np
import pytest
import torch

from snugllm.backends import create_backend
from snugllm.backends.interface import Step
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.kernels import routing
from snugllm.backends.torch.kernels.grouped_matmul import grouped_matmul
from snugllm.backends.torch.layout import stacks
from snugllm.config.section import Section
from snugllm.graph.experts import Route
from snugllm.graph.model import TOKENS, Shard
from snugllm.graph.ops import new_value
from snugllm.layers.decoder import trace_model
from snugllm.layers.experts import RoutedMLP, Router, with_ffn
from snugllm.layers.mlp import MLP
from snugllm.layers.scope import Scope
from snugllm.models import llama
from tests.checkpoints.text import SIZES
from tests.torch_backend.banks import expert_bank
from tests.torch_backend.rig import (
    batch,
    dummy_weights,
    generate,
    loaded,
    prompts_of,
    sampling,
    settings_for,
    trace,
)
from tests.torch_backend.test_ahead_of_time import compiled  # noqa: F401
from tests.torch_backend.test_backend import assert_same


def test_every_option_of_a_router_means_the_same_on_both_backends():
    options = {"logit_bias": True, "eps": 0.1, "scale": 2.5, "scoring": "sigmoid"}
    router = Router(6, 2, selection_bias="mlp.bias", expert_scales="mlp.scales", **options)
    ffn = RoutedMLP(router, 40, "gelu_tanh", shared=MLP(48, "silu"))
    model = trace_model(Scope(Shard()), with_ffn(llama.llama(Section(SIZES)), ffn))
    results = []
    for name in ("native", "torch"):
        backend = create_backend(model, settings_for(model, backend=name, block_size=16))
        backend.load(dummy_weights(model))
        backend.add_sequence(0, sampling(num_logprobs=20))
        step = Step(batch({0: (0, *prompts_of(30))}, model.kv_groups, block_size=16))
        results.append(backend.submit(step)().logprobs[0])
    assert results[0][0].tolist() == results[1][0].tolist()
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "num_rows", "kernel"),
    [
        (None, 1, "_few_rows"),
        ("int4", 1, "_few_rows"),
        (None, 9, "_grouped_matmul"),
        ("int4 reordered", 100, "_grouped_matmul"),
        (None, 600, "_grouped_matmul"),
        ("table", 9, "_grouped_matmul"),
    ],
)
def test_grouped_products_compile(compiled, name, num_rows, kernel):  # noqa: F811
    x, out = (torch.zeros(num_rows, width, dtype=torch.bfloat16) for width in (1024, 64))
    grouped_matmul(
        x, expert_bank(name, 64, 1024, x.dtype), routing.Groups(torch.zeros(num_rows, 1), 0, 3), out
    )
    assert [each for each in compiled if each not in ("_arrange", "_sort")] == [kernel]


def test_routing_and_mixing_compile(compiled):  # noqa: F811
    logits, vector = torch.zeros(2, 128, dtype=torch.bfloat16), torch.zeros(128)
    routes = routing.route(Route(new_value(TOKENS, 128), 8), logits, vector, vector)
    routing.mix(logits.view(2, 8, 16), routes[:, :8])
    assert compiled == ["_route", "_mix"]


def test_experts_are_offloaded_first_and_copied_only_for_a_crowd(tiny, monkeypatch):
    model, copies = trace(tiny("qwen3_moe")), []
    formats = dummy_weights(model).formats
    size = sum(each.num_bytes for each in stacks(model, formats, "float32") if each.specs[0].bank)
    for each in stacks(model, formats, "float32", size):
        assert each.offloaded == bool(each.specs[0].bank)
    backend = loaded(model, offload_bytes=size)
    monkeypatch.setattr(Device, "upload", lambda _, tensor: copies.append(tensor.dim()) or tensor)
    for lengths in ((3,), (60, 60)):
        work = prompts_of(*lengths), [100] * len(lengths)
        assert_same(generate(backend, model, *work), generate(loaded(model), model, *work), 0)
        assert (2 in copies) == (len(lengths) > 1)
