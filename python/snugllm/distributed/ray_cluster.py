"""Finds a Ray cluster, or starts one that stays on this machine and reports to nobody."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from snugllm.errors import ConfigError, EngineError

logger = logging.getLogger(__name__)

PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too. Ray then binds to loopback, and does not look for
    # its own address by connecting to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Ray's least. No tensor passes through the object store.
_OBJECT_STORE_BYTES = 80 << 20

_lock = threading.Lock()
_num_users = 0
_started_here = False


@contextmanager
def connected(num_cpus: int) -> Iterator[None]:
    """A cluster that is started here has `num_cpus` or more, and stops with its last user."""
    global _num_users, _started_here
    import ray

    with _lock:
        if not ray.is_initialized():
            _started_here = not _attach()
            if _started_here:
                logger.info("No Ray cluster was found, so one is started on this machine.")
                start_private_cluster(
                    num_cpus=max(num_cpus, os.cpu_count() or 1),
                    object_store_memory=_OBJECT_STORE_BYTES,
                )
        _num_users += 1
    try:
        yield
    finally:
        with _lock:
            _num_users -= 1
            if _started_here and not _num_users:
                _started_here = False
                ray.shutdown()


def start_private_cluster(**options: Any) -> None:
    """`ray.init` for a cluster of one node, on loopback."""
    import ray

    with private_settings():
        try:
            ray.init("local", include_dashboard=False, logging_level=logging.WARNING, **options)
        except Exception as error:  # Ray raises bare ones.
            raise EngineError(
                f"Cannot start Ray on this machine: {error} Try again, or leave "
                "distributed_executor_backend unset to use local processes."
            ) from error


@contextmanager
def private_settings() -> Iterator[None]:
    """For as long as it takes to start nodes."""
    with (
        mock.patch.dict(os.environ, PRIVATE_ENVIRONMENT),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reporting off, Ray starts the dashboard's process,
        # which then queries cloud metadata servers. It has no setting against that.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _attach() -> bool:
    """To the cluster that RAY_ADDRESS names, or else to one that this machine belongs to."""
    import ray

    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        return False
    try:
        ray.init(address or "auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        if address:
            raise ConfigError(
                f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {error} "
                "Correct the address, or unset it to start a cluster on this machine."
            ) from None
        return False
    return True
