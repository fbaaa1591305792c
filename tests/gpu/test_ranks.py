"""Two ranks joined by NCCL. Where there is one GPU, both take it."""

import uuid

import pytest
import torch

from snugllm.backends.torch import probe
from snugllm.distributed import local
from snugllm.memory.pricing.costs import Costs
from tests.gpu.asking import answers, assert_close


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    if torch.cuda.device_count() > 1:
        return
    gpus, environment = probe.probe_gpus(), local.thread_environment
    monkeypatch.setattr(probe, "probe_gpus", lambda count: gpus * count)
    monkeypatch.setattr(Costs, "_device", lambda self, rank: "cuda:0")

    def as_another_host(settings):
        """NCCL refuses two ranks on one GPU of one host. These talk over loopback."""
        return environment(settings) | {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_NET": "Socket"}

    monkeypatch.setattr(local, "thread_environment", as_another_host)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", {}),
        ("qwen3_moe", {"enable_expert_parallel": True, "enforce_eager": True}),
    ],
    ids=str,
)
def test_two_ranks_give_what_one_does(tiny, family, arguments):
    found = answers(tiny(family), tensor_parallel_size=2, **arguments)
    assert_close(found, answers(tiny(family), device="cpu"))
