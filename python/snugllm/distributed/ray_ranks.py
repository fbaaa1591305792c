"""Places ranks as Ray actors. Ray only starts and stops them: steps go over a direct socket."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from snugllm.backends.interface import BackendSettings
from snugllm.distributed import ray_cluster
from snugllm.distributed.local import thread_environment
from snugllm.distributed.messages import Crew, Link, listen
from snugllm.errors import ConfigError, EngineError

_SECRET_BYTES = 32
_GREETING_SECONDS = 10.0
_START_SECONDS = 300.0
_EXIT_SECONDS = 5.0
_INHERITED = ("HF_HUB_OFFLINE", "HF_ENDPOINT", "SNUGLLM_CPU_ISA", "SNUGLLM_DEBUG_OPS")


class RankActor:
    def listen(self, environment: dict[str, str]) -> tuple[str, int, int]:
        """This rank's address, port and pid."""
        os.environ.update(environment)
        own_address: Callable[[], str] = ray.util.get_node_ip_address
        self._listener = listen(own_address())
        address, port = self._listener.getsockname()[:2]
        return address, port, os.getpid()

    def serve(self, secret: bytes) -> None:
        from snugllm.distributed.worker import serve

        with self._listener:
            while not _knows(connection := self._listener.accept()[0], secret):
                connection.close()
        _prepare(connection)
        serve(connection.makefile("rb"), connection.makefile("wb"))
        connection.shutdown(socket.SHUT_WR)


def start_on_ray(settings: Sequence[BackendSettings], placement_seconds: float) -> Crew:
    bundles = [
        {"CPU": float(each.num_threads)} if each.device == "cpu" else {"CPU": 1.0, "GPU": 1.0}
        for each in settings
    ]
    with ExitStack() as stack:
        stack.enter_context(ray_cluster.connected(int(sum(each["CPU"] for each in bundles))))
        group = ray.util.placement_group(bundles, strategy="PACK")
        stack.callback(_remove, group)
        if not group.wait(placement_seconds):
            raise ConfigError(_explain_lack_of_room(bundles, placement_seconds))
        actor_class: Any = ray.remote(RankActor)
        actors = [
            actor_class.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote()
            for rank, bundle in enumerate(bundles)
        ]
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        listening = [
            actor.listen.remote(inherited | thread_environment(each))
            for actor, each in zip(actors, settings, strict=True)
        ]
        links = [_link(rank, actor, listening[rank], stack) for rank, actor in enumerate(actors)]
        return Crew(links, False, stack.pop_all().close)


def _link(rank: int, actor: Any, listening: Any, stack: ExitStack) -> Link:
    secret = secrets.token_bytes(_SECRET_BYTES)
    try:
        address, port, pid = ray.get(listening, timeout=_START_SECONDS)
        serving = actor.serve.remote(secret)
        connection = stack.enter_context(socket.create_connection((address, port), _START_SECONDS))
        connection.sendall(secret)
    except (RayError, OSError) as error:
        raise EngineError(
            f"Rank {rank} did not start on the Ray cluster. Every node needs this version of "
            f"snugllm, and must accept connections from the driver. {error}"
        ) from None
    _prepare(connection)

    def kill() -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        if ray.is_initialized():
            ray.kill(actor)

    def describe_exit() -> str:
        try:
            if ray.is_initialized():
                ray.get(serving, timeout=_EXIT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            pass
        except RayError as error:
            return f"has died ({str(error).strip().splitlines()[-1]})"
        return "has closed its connection"

    streams = connection.makefile("rb"), connection.makefile("wb")
    return Link(*streams, address, pid, kill, describe_exit)


def _knows(connection: socket.socket, secret: bytes) -> bool:
    """Nothing is unpickled from a peer that does not.

    multiprocessing's own challenge has no timeout, so one silent peer would hold the rank.
    """
    connection.settimeout(_GREETING_SECONDS)
    given = b""
    with suppress(OSError):
        while len(given) < len(secret) and (more := connection.recv(len(secret) - len(given))):
            given += more
    return hmac.compare_digest(given, secret)


def _prepare(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _remove(group: Any) -> None:
    # Any call would start a new cluster, if the caller has shut Ray down.
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def _explain_lack_of_room(bundles: Sequence[dict[str, float]], seconds: float) -> str:
    free = ray.available_resources()
    needs = " and ".join(f"{count:g} {name}" for name, count in bundles[0].items())
    has = " and ".join(f"{free.get(name, 0):g} {name}" for name in bundles[0])
    return (
        f"Ray found no room in {seconds:g} s for {len(bundles)} ranks of {needs} each: the "
        f"cluster has {has} free. Add nodes, lower tensor_parallel_size or num_threads, or raise "
        "distributed_timeout_seconds to wait longer."
    )
