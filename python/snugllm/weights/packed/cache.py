"""The weight cache: a folder for each packed model, shared by every process of a user.

An entry is written as `NAME.partial` and arrives by rename. Whoever writes or uses a folder holds a
lock on it, which a kill releases. Only a folder that can be locked alone is ever removed.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from snugllm.config.sizes import parse_size
from snugllm.errors import ConfigError
from snugllm.record import record

FOLDER_SETTING, SIZE_SETTING = "SNUGLLM_CACHE", "SNUGLLM_CACHE_SIZE"
_DEFAULT_SIZE = "32GiB"
# What is left free: this share of the disk, but no more than so many bytes.
_SPARED_SHARE, _MOST_SPARED_BYTES = 0.05, 8 << 30
_PARTIAL = ".partial"
_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{16}(\.partial)?")


class Held:
    """A lock on a folder, which follows it through a rename."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    @classmethod
    def take(cls, path: Path, *, alone: bool, wait: bool = False) -> "Held | None":
        """None if the folder is gone, or is another's and we do not wait."""
        try:
            held = cls(path)
        except OSError:
            return None
        with suppress(OSError):
            held._lock(alone, wait)
            if os.path.samestat(os.fstat(held._descriptor), os.stat(path)):
                return held
        held.close()
        return None

    @property
    def is_held(self) -> bool:
        return self._descriptor >= 0

    def publish(self) -> None:
        """Makes a partial entry whole, and shares it."""
        os.fsync(self._descriptor)
        self.path = self.path.rename(self.path.with_suffix(""))
        self._lock(alone=False, wait=True)

    def discard(self) -> None:
        """Those who have its files open keep them."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), os.stat(self.path)):
                shutil.rmtree(self.path, ignore_errors=True)
        self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            self.close()

    def _lock(self, alone: bool, wait: bool) -> None:
        import fcntl

        kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        fcntl.flock(self._descriptor, kind | (0 if wait else fcntl.LOCK_NB))


@record
class Listed:
    path: Path
    num_bytes: int
    last_used: float
    is_in_use: bool

    @property
    def is_partial(self) -> bool:
        return self.path.suffix == _PARTIAL


class WeightCache:
    """An entry's name is a key of the model and its options, and then a key of its source files."""

    def __init__(self) -> None:
        home = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "snugllm")
        self.folder = Path(os.path.expanduser(os.environ.get(FOLDER_SETTING) or home)).absolute()
        size = os.environ.get(SIZE_SETTING) or _DEFAULT_SIZE
        self.max_bytes = -1
        with suppress(ValueError):
            self.max_bytes = parse_size(size)
        if self.max_bytes < 0:
            raise ConfigError(f"{SIZE_SETTING}={size} is no size. Give one such as 50GiB.")

    def entries(self) -> list[Listed]:
        """The least recently used come first."""
        return sorted(self._list(), key=lambda each: each.last_used)

    def find(self, name: str) -> Held | None:
        held = Held.take(self.folder / name, alone=False, wait=True)
        if held:
            with suppress(OSError):
                os.utime(held.path)
        return held

    def has_any(self, model_key: str) -> bool:
        return any(path.suffix != _PARTIAL for path in self.folder.glob(f"{model_key}-*"))

    def is_writable(self) -> bool:
        nearest = nearest_folder(self.folder)
        return os.name == "posix" and nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)

    def room_bytes(self) -> int:
        """What the disk can take, once every entry that is not in use has gone."""
        return self._free_bytes() + sum(it.num_bytes for it in self._list() if not it.is_in_use)

    def begin(self, name: str, num_bytes: int, *, is_needed: bool) -> Held | None:
        """An empty partial entry, with room made for it. None if there is none, or if it is there.

        One that `is_needed` may pass the cap, and waits for another process that is writing it.
        """
        if num_bytes > self.max_bytes and not is_needed:
            return None
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path, held = self.folder / f"{name}{_PARTIAL}", None
        for _ in range(8 if is_needed else 1):
            if held is None and not (self.folder / name).exists():
                path.mkdir(exist_ok=True)
                held = Held.take(path, alone=True, wait=is_needed)
        if held is None:
            return None
        for left in path.iterdir():
            left.unlink()
        if (self.folder / name).exists() or not self._make_room(name, num_bytes, is_needed):
            held.discard()
            return None
        return held

    def remove(self, entry: Listed) -> bool:
        held = Held.take(entry.path, alone=True)
        if held:
            held.discard()
        return held is not None and not entry.path.exists()

    def _make_room(self, name: str, num_bytes: int, is_needed: bool) -> bool:
        model_key = name.partition("-")[0]
        for each in self._list():
            if each.is_partial or each.path.name.startswith(model_key):
                self.remove(each)  # It was given up, or its source has changed.
        entries = self.entries()
        excess = sum(each.num_bytes for each in entries) + num_bytes - self.max_bytes
        lack, spare = num_bytes - self._free_bytes(), [it for it in entries if not it.is_in_use]
        if max(lack, 0 if is_needed else excess) > sum(each.num_bytes for each in spare):
            return False
        for each in spare:
            if max(excess, lack) > 0 and self.remove(each):
                excess, lack = excess - each.num_bytes, lack - each.num_bytes
        return lack <= 0

    def _free_bytes(self) -> int:
        disk = shutil.disk_usage(nearest_folder(self.folder))
        return disk.free - min(int(disk.total * _SPARED_SHARE), _MOST_SPARED_BYTES)

    def _list(self) -> Iterator[Listed]:
        for path in self.folder.glob("*-*"):
            with suppress(OSError):  # Another process has just removed it.
                if _NAME.fullmatch(path.name):
                    size = sum(each.stat().st_size for each in path.iterdir())
                    yield Listed(path, size, path.stat().st_mtime, _is_in_use(path))


def _is_in_use(path: Path) -> bool:
    held = Held.take(path, alone=True)
    if held:
        held.close()
    return held is None


def nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def is_in_memory(path: Path) -> bool:
    """Whether files there are held in RAM."""
    import psutil

    real = Path(os.path.realpath(nearest_folder(path)))
    mounts = [
        each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")
