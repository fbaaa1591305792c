"""Forms torch's default process group: NCCL on CUDA, Gloo on a CPU."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch._C._distributed_c10d import Store, TCPStore

from snugllm.distributed.messages import Job, Noticeboard, listen

# Deadlines are the driver's, which can tell the rank that is stuck from those that wait for it.
_NEVER = timedelta(days=7)
_CONNECTING = timedelta(minutes=5)


class _RelayedStore(Store):
    """What Gloo needs to connect. torch's TCP store would ask DNS for a name, even of loopback."""

    def __init__(self, board: Noticeboard) -> None:
        super().__init__()
        self._board = board

    def set(self, key: str, value: str | bytes) -> None:
        self._board.post(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._board.read(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._board.read(key)

    def clone(self) -> Store:
        return self


class Rendezvous:
    def __init__(self, job: Job, board: Noticeboard) -> None:
        self._job = job
        self._size = job.args.tensor_parallel_size
        self._board = board
        # torch does not keep a store's Python half alive.
        self._relayed = _RelayedStore(board)

    def meet(self) -> None:
        job = self._job
        self._choose_interface()
        store: Store
        if job.settings.device == "cpu":
            backend, device, store = "gloo", None, self._relayed
            if job.settings.cores and sys.platform == "linux":
                # Gloo's threads inherit this, and so disturb no other rank's cores.
                with suppress(OSError):
                    os.sched_setaffinity(0, job.settings.cores)
        else:
            backend, store = "nccl", self._tcp_store()
            device = torch.device("cuda", torch.device(job.settings.device).index or 0)
            torch.cuda.set_device(device)
        distributed.init_process_group(
            backend,
            store=store,
            rank=job.rank,
            world_size=self._size,
            timeout=_NEVER,
            device_id=device,
        )

    def leave(self) -> None:
        distributed.destroy_process_group()

    def _tcp_store(self) -> Store:
        """NCCL's threads go on using the store, so it needs one of torch's own."""
        if self._job.rank > 0:
            host, port = self._board.read("store").decode().split()
            return TCPStore(host, int(port), self._size, timeout=_CONNECTING)
        # Left to itself, the store would listen on every interface.
        listener = listen(self._job.address)
        host, number = listener.getsockname()[:2]
        self._board.post("store", f"{host} {number}".encode())
        return TCPStore(
            host,
            number,
            self._size,
            is_master=True,
            timeout=_CONNECTING,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _choose_interface(self) -> None:
        """Otherwise both libraries go by the host name, which may resolve to anything."""
        address = self._job.address
        local = self._job.args.distributed_executor_backend != "ray"
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                    if local or variable not in os.environ:
                        os.environ[variable] = name
