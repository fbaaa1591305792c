"""Measures this process's memory, and hands the allocator's free pages back to the OS."""

import ctypes
import mmap
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES = 512 << 10


def resident_bytes() -> int:
    if sys.platform == "linux":
        # Importing psutil would add to the very figure that is asked for.
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    import psutil

    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # getrusage's figure would include the peak of the process that started this one.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def trim_heap() -> None:
    """glibc keeps freed pages that lie below a live block until it is asked for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_heap_tight() -> None:
    """For the whole process. Once a large block has been freed, glibc would otherwise leave up to
    twice its size at the end of each thread's heap, which `trim_heap` does not reach."""
    if sys.platform == "linux" and (tune := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            tune(setting, _LARGE_BLOCK_BYTES)


def keep_torch_tight(budget_bytes: int | None, backend: str, device: str) -> None:
    """On a CPU, torch's freed temporaries would take a process past its budget."""
    if budget_bytes and (backend, device) == ("torch", "cpu"):
        keep_heap_tight()
