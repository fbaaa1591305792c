import pytest

from snugllm.config import EngineArgs
from snugllm.errors import ConfigError
from snugllm.memory.probe.threads import Threads, assign_threads
from tests.memory.machines import machine

BIND = "VLLM_CPU_OMP_THREADS_BIND"
TWO_NODES = machine(nodes=[range(0, 8, 2), range(1, 8, 2)])


def assign(host, num_ranks=1, **arguments):
    return assign_threads(host, EngineArgs(model="m", tensor_parallel_size=num_ranks, **arguments))


def test_one_rank_takes_every_core_unpinned():
    assert assign(TWO_NODES) == [Threads(8)]


@pytest.mark.parametrize(
    ("num_ranks", "cores"),
    [
        (2, [(0, 2, 4, 6), (1, 3, 5, 7)]),
        (3, [(0, 2), (4, 6, 1), (3, 5, 7)]),
        (4, [(0, 2), (4, 6), (1, 3), (5, 7)]),
    ],
)
def test_ranks_get_their_own_cores_by_node(num_ranks, cores):
    assert assign(TWO_NODES, num_ranks) == [Threads(len(each), each) for each in cores]


@pytest.mark.parametrize(
    ("host", "arguments"),
    [
        (machine(nodes=[range(2)]), {}),
        (machine(quota=2.5), {}),
        (machine(), {"num_threads": 4}),
    ],
)
def test_ranks_that_share_cores_never_spin(host, arguments):
    count = arguments.get("num_threads", 1)
    assert assign(host, 3, **arguments) == [Threads(count, None, spin=False)] * 3


def test_less_than_one_cpu_still_gives_a_thread():
    assert assign(machine(quota=0.3))[0].count == 1


def test_ranks_under_ray_are_not_pinned():
    assert assign(TWO_NODES, 2, distributed_executor_backend="ray") == [Threads(4)] * 2


def test_listed_cores_win_over_the_quota(monkeypatch):
    monkeypatch.setenv(BIND, " 0-2, 7 | 4 ")
    assert [each.cores for each in assign(machine(quota=2), 2)] == [(0, 1, 2, 7), (4,)]
    assert assign(machine(), 2) == [Threads(4, (0, 1, 2, 7)), Threads(1, (4,))]
    monkeypatch.setenv(BIND, "0-1|1-2")
    assert not any(each.spin for each in assign(machine(), 2))


def test_nobind_pins_nothing_and_follows_openmp(monkeypatch):
    monkeypatch.setenv(BIND, "nobind")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert assign(TWO_NODES, 2) == [Threads(4)] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert assign(TWO_NODES, 2) == [Threads(3)] * 2


def test_reserved_cores_are_left_out(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_NUM_OF_RESERVED_CPU", "2")
    assert assign(TWO_NODES) == [Threads(6)]
    assert assign(TWO_NODES, 2) == [Threads(3, (0, 2, 4)), Threads(3, (1, 3, 5))]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((BIND, each) for each in ("all", "3-1", "0|1", "|", "0-3;4")),
        ("VLLM_CPU_NUM_OF_RESERVED_CPU", "-1"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=name):
        assign(machine())


def test_more_threads_than_listed_cores_are_refused(monkeypatch):
    monkeypatch.setenv(BIND, "0-1")
    assert assign(machine(), num_threads=1) == [Threads(1, (0,))]
    with pytest.raises(ConfigError, match="num_threads=3"):
        assign(machine(), num_threads=3)
