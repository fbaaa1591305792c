"""Three backends joined over Gloo. They are threads, since each process would import torch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
from torch import distributed

from snugllm.backends.torch.ops import collectives
from snugllm.graph import ops
from tests.torch_backend.rig import generate, loaded, prompts_of, trace


def test_uneven_ranks_equal_one(tiny, monkeypatch):
    folder = tiny(vocab_size=515, num_attention_heads=8, num_key_value_heads=4)
    work = (prompts_of(9, 1, 20, 4), [3, 5, 4, 5], [{"temperature": 0.5, "top_k": 2}] * 4)
    store, own = distributed.HashStore(), threading.local()
    by_thread = SimpleNamespace(
        get_rank=lambda: own.group.rank(),
        all_reduce=lambda x: own.group.allreduce([x]).wait(),
        all_gather=lambda pieces, x: own.group.allgather([pieces], [x]).wait(),
        broadcast=lambda x, source: own.group.broadcast(x, source).wait(),
    )
    monkeypatch.setattr(collectives, "distributed", by_thread)
    models = [trace(folder, rank, 3) for rank in range(3)]
    (gather,) = [op for op in models[0].head.ops if isinstance(op, ops.AllGather)]
    assert len(set(gather.widths)) > 1

    def run(rank):
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(minutes=2)
        own.group = gloo(store, rank, 3, options)
        return generate(loaded(models[rank]), models[rank], *work, overlap=True)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(run, range(3))
    whole = trace(folder)
    tokens, logprobs = generate(loaded(whole), whole, *work)
    assert [each[0] for each in (first, *others)] == [tokens] * 3
    np.testing.assert_allclose(first[1], logprobs, atol=1e-4)
    assert not any(len(each[1]) for each in others)
