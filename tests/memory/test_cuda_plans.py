import importlib.util

import pytest

from snugllm.backends.torch import probe
from snugllm.errors import ConfigError
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB, MIB, machine, plan_for, plan_on

LLAMA = FULL_SIZE / "Llama-3.1-8B-Instruct"


@pytest.fixture
def gpus(monkeypatch):
    """`gpus(free, ...)` puts 40 GiB cards in the machine, with so many GiB free."""

    def install(*free):
        cards = [
            probe.Gpu(index, "Card", 40 * GIB, int(gib * GIB), 300 * MIB, (8, 0))
            for index, gib in enumerate(free)
        ]
        monkeypatch.setattr(probe, "probe_gpus", lambda count: cards[:count])

    return install


def start(device="auto", host=None, **arguments):
    return plan_on(host or machine(), LLAMA, device=device, **arguments)


def test_auto_takes_a_gpu_if_there_is_one(gpus):
    gpus()
    assert (start().device, start().backend) == ("cpu", "native")
    gpus(40)
    assert (start().device, start().backend) == ("cuda", "torch")
    assert start(backend="native").device == "cpu"
    assert start("cpu", backend="torch").backend_settings().kv_type == "bfloat16"


def test_a_gpu_without_torch_names_both_cures(gpus, monkeypatch):
    gpus(40)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r'snugllm\[torch\].*device="cpu"'):
        start()
    assert start("cpu").fits
    assert "needs torch" in str(start(starting=False))


def test_missing_gpus_are_explained(gpus):
    gpus()
    with pytest.raises(ConfigError, match='CUDA_VISIBLE_DEVICES; or set device="cpu"'):
        start("cuda")
    with pytest.raises(ConfigError, match="memory_budget"):
        start("cuda", starting=False)
    gpus(40)
    with pytest.raises(ConfigError, match="lower tensor_parallel_size"):
        start(tensor_parallel_size=2)


def test_another_process_on_the_gpu_is_not_charged_to_us(gpus):
    gpus(40)
    alone = start(gpu_memory_utilization=0.5)
    assert 19.9 * GIB < alone.peak_bytes <= 20 * GIB
    gpus(22)
    assert start(gpu_memory_utilization=0.5).kv_cache_bytes == alone.kv_cache_bytes


@pytest.mark.parametrize(("free", "limit"), [(40, 0.92 * 40), (25, 0.97 * 25)])
def test_the_default_is_92_percent_or_most_of_what_is_free(gpus, free, limit):
    gpus(free)
    assert (limit - 0.1) * GIB < start().peak_bytes <= limit * GIB


def test_the_named_device_and_the_fullest_rank_set_the_limit(gpus):
    gpus(1, 30, 20)
    assert start("cuda:1").limit_bytes == pytest.approx(0.97 * 30 * GIB)
    plan = start("cuda:1", tensor_parallel_size=2)
    assert plan.limit_bytes == pytest.approx(0.97 * 20 * GIB)
    assert plan.backend_settings(1).device == "cuda:2"


def test_more_ranks_are_advised_only_if_the_gpus_are_there(gpus):
    def advised():
        return [advice.args for advice in start().advice]

    gpus(12)
    assert {"tensor_parallel_size": 2} not in advised()
    gpus(12, 12)
    assert {"tensor_parallel_size": 2} in advised()


def test_graph_bytes_fall_with_fewer_sizes_and_vanish_when_eager():
    def planned(**arguments):
        return plan_for(LLAMA, device="cuda", memory_budget="40GiB", **arguments)

    every = planned()
    few = planned(compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16]})
    eager = planned(enforce_eager=True)
    assert every.cudagraph_capture_sizes[-1] == every.max_num_seqs
    assert every.graph_bytes > few.graph_bytes > eager.graph_bytes == 0
    assert every.kv_cache_bytes < few.kv_cache_bytes < eager.kv_cache_bytes
    rows = {line.split()[0]: line for line in str(every).splitlines() if line.startswith("  ")}
    assert "estimate" in rows["graphs"]
    assert "estimate" not in rows["weights"]


def test_graph_settings_cost_nothing_on_the_native_backend():
    plan = plan_for(LLAMA, compilation_config={"cudagraph_capture_sizes": [1]}, cpu_offload_gb=4)
    assert (plan.graph_bytes, plan.peak_bytes) == (0, plan_for(LLAMA).peak_bytes)
    assert sum("no effect" in note for note in plan.notes) == 2


def test_the_host_s_plan_counts_up_to_six_threads_that_compile(gpus):
    gpus(40)
    one, six, twelve = (start(num_threads=count).host_bytes >> 20 for count in (1, 6, 12))
    assert six - one >= 5 * 64 > 64 > twelve - six


def test_offloaded_weights_move_to_the_host_and_must_fit_there(gpus):
    gpus(40)
    base, plan = start(), start(cpu_offload_gb=4)
    moved = base.weights_bytes - plan.weights_bytes
    assert moved == pytest.approx(4 * GIB, rel=0.06)
    assert plan.host_bytes - base.host_bytes == pytest.approx(moved, rel=0.02)
    assert plan.backend_settings().offload_bytes == 4 * GIB
    assert "beside the GPU" in start(host=machine(available=4 * GIB), cpu_offload_gb=4).problem
