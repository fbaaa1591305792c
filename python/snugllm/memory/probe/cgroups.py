"""Reads the memory and CPU limits that cgroups, v1 or v2, put on this process."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from snugllm.record import record

# v1 spells "unlimited" as the largest multiple of the page size that a signed word holds.
_UNLIMITED = 1 << 60


@record
class MemoryLimit:
    limit_bytes: int
    available_bytes: int
    """The limit, less what the group holds that the kernel cannot reclaim."""


def read_text(path: Path) -> str:
    """A kernel file's text, or nothing where it is absent or hidden from us."""
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""


def memory_limits(root: Path) -> list[MemoryLimit]:
    """Every limit on this process's group and on its ancestors."""
    found = []
    for folder in _folders(root, "memory"):
        stat = _statistics(folder / "memory.stat")
        # memory.high only throttles, but so hard that a model past it is of no use.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [_number(read_text(folder / name)) for name in names]
        # In a v1 container this is the only trace of a limit on an ancestor outside it.
        limits.append(stat.get("hierarchical_memory_limit"))
        limit = min((each for each in limits if each is not None), default=_UNLIMITED)
        if limit >= _UNLIMITED:
            continue
        usage = read_text(folder / "memory.current") or read_text(folder / "memory.usage_in_bytes")
        reclaimable = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("inactive_file", "active_file", "slab_reclaimable")
        )
        held = max(0, (_number(usage) or 0) - reclaimable)
        found.append(MemoryLimit(limit, max(0, limit - held)))
    return found


def cpu_quota(root: Path) -> float | None:
    """The smallest quota on this process's group and its ancestors, in CPUs."""
    quotas = []
    for folder in _folders(root, "cpu"):
        words = read_text(folder / "cpu.max").split() or [
            read_text(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        quota, period = _number(words[0]), _number(words[-1])
        if quota and period and len(words) == 2:
            quotas.append(quota / period)
    return min(quotas, default=None)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's group, then each ancestor that is mounted, in both hierarchies."""
    for line in read_text(root / "proc/self/cgroup").splitlines() or ["0::/", f"1:{controller}:/"]:
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        top, mount_point = _mount(root, controller if controllers else None)
        path = PurePosixPath(group)
        # A container often sees its group's name on the host, with only that group mounted.
        inside = path.is_relative_to(top) and ".." not in path.parts
        parts = path.relative_to(top).parts if inside else ()
        for depth in range(len(parts), -1, -1):
            yield root.joinpath(mount_point.lstrip("/"), *parts[:depth])


def _mount(root: Path, v1_controller: str | None) -> tuple[str, str]:
    """Which group a hierarchy's mount shows at its top, and where it is mounted."""
    found = ("/", f"/sys/fs/cgroup/{v1_controller or ''}")
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        place, separator, kind = line.partition(" - cgroup")
        if not separator:
            continue
        options = kind.split()[-1].split(",")
        if v1_controller in options if v1_controller else kind.startswith("2"):
            top, mount_point = map(_unescape, place.split()[3:5])
            found = (top, mount_point)
            if mount_point.startswith("/sys/fs/cgroup"):
                break
    return found


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _number(text: str) -> int | None:
    """None for `max`, `-1` and a missing file."""
    return int(text) if text.strip().isdigit() else None


def _statistics(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}
