"""Shares a machine's cores among the ranks that run on it."""

import os

from snugllm.config import EngineArgs
from snugllm.errors import ConfigError
from snugllm.memory.probe.machine import Machine, parse_cpu_list
from snugllm.record import record

_BIND = "VLLM_CPU_OMP_THREADS_BIND"
_RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"


@record
class Threads:
    """One rank's compute threads."""

    count: int
    cores: tuple[int, ...] | None = None
    spin: bool = True
    """False where threads outnumber the CPUs that they get, so that waiting must not burn one."""


def assign_threads(machine: Machine, args: EngineArgs, on_cuda: bool = False) -> list[Threads]:
    """For each rank. Unless a count is given, it follows the affinity mask and the CPU quota."""
    num_ranks, num_threads = args.tensor_parallel_size, args.num_threads
    bind = "auto" if on_cuda else os.environ.get(_BIND, "").strip().lower() or "auto"
    if bind not in ("auto", "nobind"):
        return _listed(machine, bind, num_ranks, num_threads)
    if bind == "nobind" and num_threads is None:
        num_threads = _count_variable("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", ""))

    shares = _shares(machine, num_ranks)
    num_cores = sum(map(len, machine.nodes))
    usable = num_cores - (_count_variable(_RESERVED, os.environ.get(_RESERVED, "")) or 0)
    usable = min(usable, int(machine.cpu_quota or usable))
    counts = [num_threads or max(1, min(len(share), usable // num_ranks)) for share in shares]
    if usable == num_cores and not num_threads:
        counts = [max(1, len(share)) for share in shares]

    # One rank is left to the OS, which can steer it around other work. So are ranks under a
    # quota, where every container on the host would otherwise pick the same first cores.
    pin = (
        bind == "auto"
        and num_ranks > 1
        and not on_cuda
        and args.distributed_executor_backend != "ray"
        and (machine.cpu_quota or num_cores) >= num_cores
        and all(count <= len(share) for count, share in zip(counts, shares, strict=True))
    )
    spin = sum(counts) <= max(1, min(len(machine.cpus), machine.cpu_quota or len(machine.cpus)))
    return [
        Threads(count, share[:count] if pin else None, spin)
        for count, share in zip(counts, shares, strict=True)
    ]


def _shares(machine: Machine, num_ranks: int) -> list[tuple[int, ...]]:
    """Runs of cores in node order, which never straddle a node when the ranks divide evenly."""
    nodes = machine.nodes
    if num_ranks % len(nodes) or min(map(len, nodes)) < num_ranks // len(nodes):
        nodes = (sum(nodes, ()),)
    parts = num_ranks // len(nodes)
    return [
        node[len(node) * part // parts : len(node) * (part + 1) // parts]
        for node in nodes
        for part in range(parts)
    ]


def _listed(machine: Machine, bind: str, num_ranks: int, num_threads: int | None) -> list[Threads]:
    cure = "Use auto, nobind, or one list of cores for each rank, as in 0-3|4-7."
    try:
        lists = [parse_cpu_list(part) for part in bind.split("|")]
    except ValueError as error:
        raise ConfigError(f"{_BIND}={bind} is not valid: {error}. {cure}") from None
    if len(lists) != num_ranks or not all(lists):
        raise ConfigError(
            f"{_BIND}={bind} has {sum(map(bool, lists))} list(s) of cores, but "
            f"tensor_parallel_size is {num_ranks}. {cure}"
        )
    if num_threads and num_threads > min(map(len, lists)):
        raise ConfigError(
            f"num_threads={num_threads} is more than the cores that {_BIND}={bind} gives a rank. "
            "List more cores, or leave num_threads unset."
        )
    lists = [cores[:num_threads] for cores in lists]
    # A core outside the affinity mask is passed on: the backend warns if it cannot pin to it.
    every = [core for cores in lists for core in cores]
    spin = len(every) <= min(len(machine.cpus.intersection(every)), machine.cpu_quota or len(every))
    return [Threads(len(cores), cores, spin) for cores in lists]


def _count_variable(name: str, text: str) -> int | None:
    # OpenMP allows a count for each level of nesting.
    first = text.partition(",")[0].strip()
    if first and not (first.isascii() and first.isdigit()):
        raise ConfigError(f"{name}={text} is not valid. Give a whole number, or unset it.")
    return int(first) if first else None
