"""Finds the adapters that requests name, and shares the backend's slots among them."""

from __future__ import annotations

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from snugllm.config import EngineArgs, ModelFiles
from snugllm.engine.request import Delta, Request
from snugllm.errors import ModelError, RequestError
from snugllm.lora.request import LoRARequest
from snugllm.weights.adapter import Adapter

if TYPE_CHECKING:
    from snugllm.backends.interface import Backend
    from snugllm.engine.pooling.request import PoolingRequest
    from snugllm.graph.model import Model

_MOST_CHECKED = 256


class AdapterFinder:
    """Safe on any thread."""

    def __init__(self, args: EngineArgs, model: Model) -> None:
        self._args, self._model = args, model
        self._checked: set[str] = set()
        # The plan has room for one adapter's header to be parsed here at a time.
        self._lock = threading.Lock()

    def find(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter as its files are now."""
        args = self._args
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            kind = type(request).__name__
            raise RequestError(f"lora_request must be a LoRARequest, not {kind}.", "lora_request")
        if not args.enable_lora:
            raise RequestError(
                "An adapter was given, but the engine has no room for one. Start it with "
                "enable_lora=True (--enable-lora).",
                "lora_request",
            )
        try:
            files = ModelFiles(request.path, None, args.hf_token, args.download_dir)
            adapter = Adapter.locate(request, files)
            with self._lock:
                if adapter.key not in self._checked:
                    adapter.check(self._model)
                    if len(self._checked) >= _MOST_CHECKED:
                        self._checked.clear()
                    self._checked.add(adapter.key)
        except ModelError as error:
            raise RequestError(str(error), "lora_request") from None
        return adapter


class AdapterSlots:
    """Holds a request back until its adapter has a slot. Those with none pass at once.

    Adapters get slots in the order of their oldest requests. While one waits, later requests for
    the others wait too, so that a slot is sure to fall free.
    """

    def __init__(self, num_slots: int, backend: Backend, start: Callable[[str, Any], None]) -> None:
        self._backend, self._start = backend, start
        self._held: dict[int, Adapter | None] = dict.fromkeys(range(1, num_slots + 1))
        """By slot, the least recently used first."""
        self._users: dict[str, int] = {}
        self._num_users: Counter[int] = Counter()
        self._waiting: dict[str, dict[str, Request | PoolingRequest]] = {}
        """By the key of the adapter, then by request id."""
        self._failed: list[Delta] = []

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def has_work(self) -> bool:
        return bool(self._waiting or self._failed)

    def add(self, request_id: str, request: Request | PoolingRequest) -> None:
        if not self._held:
            self._start(request_id, request)
        elif request.adapter is None:
            self._start(request_id, _in_slot(request, 0))
        else:
            self._waiting.setdefault(request.adapter.key, {})[request_id] = request

    def remove(self, *request_ids: str) -> None:
        """For requests that have ended, in whichever way."""
        for request_id in request_ids:
            if slot := self._users.pop(request_id, None):
                self._num_users[slot] -= 1
                continue
            for key in [key for key, group in self._waiting.items() if request_id in group]:
                del self._waiting[key][request_id]
                if not self._waiting[key]:
                    del self._waiting[key]

    def admit(self) -> list[Delta]:
        """Starts the requests that can start. Gives the last deltas of those that never will."""
        while self._waiting:
            key, group = next(iter(self._waiting.items()))
            held = (slot for slot, it in self._held.items() if it and it.key == key)
            free = (slot for slot in self._held if not self._num_users[slot])
            if (slot := next(held, None) or next(free, None)) is None:
                break
            del self._waiting[key]
            resident, adapter = self._held[slot], next(iter(group.values())).adapter
            assert adapter is not None
            if (resident and resident.key == key) or self._load(slot, adapter, list(group)):
                self._held[slot] = self._held.pop(slot)
                for request_id, request in group.items():
                    self._start(request_id, _in_slot(request, slot))
                    self._users[request_id] = slot
                    self._num_users[slot] += 1
        failed, self._failed = self._failed, []
        return failed

    def reload(self) -> list[str]:
        """After a sleep. Gives the running requests whose adapter is gone, to be aborted."""
        lost = []
        for slot, adapter in self._held.items():
            users = [request_id for request_id, own in self._users.items() if own == slot]
            self._held[slot] = None
            if adapter and users and not self._load(slot, adapter, users):
                lost += users
        return lost

    def _load(self, slot: int, adapter: Adapter, request_ids: list[str]) -> bool:
        self._held[slot] = None
        try:
            self._backend.load_adapter(slot, adapter)
        except (ModelError, OSError) as error:
            refusal = RequestError(str(error), "lora_request")
            self._failed += [Delta.failure(each, refusal) for each in request_ids]
            return False
        self._held[slot] = adapter
        return True


def _in_slot(request: Request | PoolingRequest, slot: int) -> Request | PoolingRequest:
    """No salt of a client's can reach another adapter's blocks, since no key holds a colon."""
    if not isinstance(request, Request):
        return dataclasses.replace(request, adapter_slot=slot)
    key = request.adapter.key if request.adapter else ""
    salt = f"{key}:{request.cache_salt or ''}"
    return dataclasses.replace(request, adapter_slot=slot, cache_salt=salt)
