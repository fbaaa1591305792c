"""A progress bar that appears only on a terminal, and only once loading proves slow."""

import sys
import time
from typing import Any

_QUIET_SECONDS = 1.5


class Progress:
    def __init__(self, num_matrices: int, *, wanted: bool) -> None:
        self._total, self._done = num_matrices, 0
        self._wanted = wanted and sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def advance(self) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.update()
        elif self._wanted and time.monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(
                desc="Loading weights", total=self._total, initial=self._done, leave=False
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
