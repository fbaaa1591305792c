"""Finds the memory and the cores that this process can really use."""

import os
import re
from pathlib import Path

from snugllm.memory.probe import cgroups
from snugllm.memory.probe.cgroups import read_text
from snugllm.record import record

# Linux supports no more, and the bound keeps a mistyped range from filling memory.
_MAX_CPUS = 8192


@record
class Machine:
    total_bytes: int
    """RAM, or the smallest cgroup limit if that is less."""
    available_bytes: int
    """Free or reclaimable, within every limit."""
    in_cgroup: bool
    """Whether a cgroup, rather than RAM, sets `available_bytes`."""
    cpus: frozenset[int]
    """The logical CPUs in this process's affinity mask."""
    nodes: tuple[tuple[int, ...], ...]
    """For each NUMA node that has any of them: one logical CPU per physical core."""
    cpu_quota: float | None = None


def probe_machine(root: Path = Path("/")) -> Machine:
    """Reads /proc and /sys under `root`, and asks psutil where there are none."""
    total, free = _ram(root)
    limits = cgroups.memory_limits(root)
    available = min([free, *(each.available_bytes for each in limits)])
    cpus = _affinity(root)
    return Machine(
        total_bytes=min([total, *(each.limit_bytes for each in limits)]),
        available_bytes=available,
        in_cgroup=available < free,
        cpus=cpus,
        nodes=_nodes(root, _physical_cores(root, cpus)),
        cpu_quota=cgroups.cpu_quota(root),
    )


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Reads the kernel's notation, as in `0-3,8`. Raises ValueError for anything else."""
    cpus: list[int] = []
    for item in text.split(",") if text.strip() else ():
        match = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CPUS:
            raise ValueError(f"{item.strip()!r} is neither a core nor a range of cores")
        cpus.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(dict.fromkeys(cpus))


def _ram(root: Path) -> tuple[int, int]:
    kib = dict(re.findall(r"^(Mem\w+):\s+(\d+)", read_text(root / "proc/meminfo"), re.MULTILINE))
    if "MemTotal" in kib and "MemAvailable" in kib:
        return int(kib["MemTotal"]) << 10, int(kib["MemAvailable"]) << 10
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _affinity(root: Path) -> frozenset[int]:
    status = read_text(root / "proc/self/status")
    if match := re.search(r"^Cpus_allowed_list:\s*(\S+)", status, re.MULTILINE):
        # The mask may name CPUs that could be plugged in but are not.
        allowed = frozenset(parse_cpu_list(match[1]))
        online = parse_cpu_list(read_text(root / "sys/devices/system/cpu/online"))
        return allowed.intersection(online) or allowed
    import psutil

    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
    return frozenset(affinity() if affinity else range(os.cpu_count() or 1))


def _physical_cores(root: Path, cpus: frozenset[int]) -> list[int]:
    """A second thread on a core adds no arithmetic units and no bandwidth, only barrier cost."""
    folder = root / "sys/devices/system/cpu"
    if not folder.is_dir():
        import psutil

        return sorted(cpus)[: psutil.cpu_count(logical=False)]
    cores: list[int] = []
    seen: set[int] = set()
    for cpu in sorted(cpus):
        if cpu not in seen:
            cores.append(cpu)
            siblings = read_text(folder / f"cpu{cpu}/topology/thread_siblings_list")
            seen.update(parse_cpu_list(siblings))
    return cores


def _nodes(root: Path, cores: list[int]) -> tuple[tuple[int, ...], ...]:
    lists = (root / "sys/devices/system/node").glob("node[0-9]*/cpulist")
    members = [set(cores).intersection(parse_cpu_list(read_text(path))) for path in lists]
    nodes = sorted(tuple(sorted(node)) for node in members if node)
    return tuple(nodes) if sum(map(len, nodes)) == len(cores) else (tuple(cores),)
