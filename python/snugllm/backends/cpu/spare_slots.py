"""The experts' slots that give way to the worker of structured outputs."""

import threading

from snugllm._native import Pager


class SpareSlots:
    """It outlasts each pager, since the worker may run while weights are loaded anew."""

    def __init__(self, num_bytes: int) -> None:
        self._num_bytes = num_bytes
        self._lock = threading.Lock()
        self._pager: Pager | None = None
        self._is_wanted = False

    def lend_to(self, pager: Pager | None) -> None:
        with self._lock:
            self._pager = pager
            self._settle()

    def give_way(self, is_wanted: bool) -> None:
        """From any thread. If their memory is wanted, it is free when this returns."""
        with self._lock:
            self._is_wanted = is_wanted
            self._settle()

    def _settle(self) -> None:
        if self._pager:
            self._pager.borrow_spare(0 if self._is_wanted else self._num_bytes)
