"""The peak memory of a process together with its children, of which the kernel keeps none."""

import contextlib
import os
import threading
from pathlib import Path

import psutil


def tree_bytes(pid):
    """Private pages, and the pages of libraries once."""
    total = library_bytes = 0
    with contextlib.suppress(OSError, psutil.Error):
        files = Path(f"/proc/{pid}/task").glob("*/children")
        for each in [pid, *(int(child) for file in files for child in file.read_text().split())]:
            process = psutil.Process(each)
            # Until a child has started its own program, it has its parent's pages.
            if each == pid or "snugllm-worker" in process.cmdline():
                held = process.memory_info()
                total += held.rss - held.shared
                library_bytes = max(library_bytes, held.shared)
    return total + library_bytes


class TreePeak(threading.Thread):
    def __init__(self, pid=None):
        super().__init__(daemon=True)
        self.peak_bytes, self._pid, self._is_over = 0, pid or os.getpid(), threading.Event()

    def run(self):
        while not self._is_over.wait(0.005):
            self.peak_bytes = max(self.peak_bytes, tree_bytes(self._pid))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self._is_over.set()
        self.join()
