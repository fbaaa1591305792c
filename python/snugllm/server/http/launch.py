"""Runs the server: binds, loads, serves, and drains when it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import gc
import ipaddress
import logging
import os
import socket
import ssl
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, cast

import uvicorn

from snugllm.config import EngineArgs
from snugllm.config.sizes import format_size
from snugllm.engine.async_llm import AsyncLLM
from snugllm.errors import ConfigError
from snugllm.server.http.app import build_app
from snugllm.server.http.connections import Connections
from snugllm.server.service import Service
from snugllm.server.settings import ApiSettings, HttpSettings

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_LISTEN_BACKLOG = 2048
# Long enough for a health check to see the failure before a supervisor sees the exit.
_FAILED_EXIT_SECONDS = 30
# For the errors of the requests that outlast the drain to reach their clients.
_LAST_WORDS_SECONDS = 3


def serve(args: EngineArgs, api: ApiSettings, http: HttpSettings) -> int:
    """The exit status. The address and the certificate are checked before the model loads."""
    _check_certificate(http)
    with _bound_socket(http) as listener:
        llm = AsyncLLM.from_engine_args(args)
        try:
            server = HttpServer(Service(llm, api), http)
            gc.freeze()  # The queue's sweeps then pass over all that start-up has made.
            _allow_reuse(listener)
            server.run([listener])
            return int(server.engine_failed)
        finally:
            llm.shutdown()


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, settings: HttpSettings) -> None:
        _adopt_uvicorn_log(settings)
        self._connections = Connections(service.queue, settings.ssl_certfile is not None)
        super().__init__(
            uvicorn.Config(
                build_app(service, settings),
                http=self._connections.protocol,
                ws="none",
                loop="asyncio",
                lifespan="off",
                log_config=None,
                access_log=not settings.disable_uvicorn_access_log,
                server_header=False,
                date_header=False,
                backlog=_LISTEN_BACKLOG,
                timeout_graceful_shutdown=int(settings.shutdown_timeout) + _LAST_WORDS_SECONDS,
                ssl_keyfile=settings.ssl_keyfile,
                ssl_certfile=settings.ssl_certfile,
                ssl_ca_certs=settings.ssl_ca_certs,
                ssl_cert_reqs=settings.ssl_cert_reqs,
                ssl_ciphers=settings.ssl_ciphers,
                h11_max_incomplete_event_size=settings.h11_max_incomplete_event_size,
            )
        )
        self.engine_failed = False
        self._service, self._settings = service, settings
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop = asyncio.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._service.async_engine.on_failure = lambda: loop.call_soon_threadsafe(self._exit_soon)
        await super().startup([self._connections.guard(each) for each in sockets or ()])
        for listener in sockets or ():
            _announce(listener, self._service, self._settings)

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. An idle server should use no CPU."""
        await self._stop.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain at once."""
        stopping, self.should_exit = self.should_exit, True
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._end_requests if stopping else self._stop.set)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._settings.shutdown_timeout
        count = self._service.queue.num_requests
        logger.info("Stopping. Waiting up to %g s for %d requests to finish.", seconds, count)
        deadline = asyncio.get_running_loop().call_later(seconds, self._end_requests)
        await super().shutdown(sockets)
        deadline.cancel()

    def _end_requests(self) -> None:
        asyncio.get_running_loop().run_in_executor(None, self._service.async_engine.close)

    def _exit_soon(self) -> None:
        self.engine_failed = True
        logger.error("/health now fails. The server exits in %d s.", _FAILED_EXIT_SECONDS)
        asyncio.get_running_loop().call_later(_FAILED_EXIT_SECONDS, self._stop.set)


@contextlib.contextmanager
def _bound_socket(settings: HttpSettings) -> Iterator[socket.socket]:
    """It does not listen yet, so clients are refused rather than kept waiting during the load."""
    host = _LOOPBACK if settings.host is None else settings.host.strip("[]")
    with contextlib.ExitStack() as stack:
        try:
            if settings.uds is not None:
                listener = stack.enter_context(_unix_socket(Path(settings.uds)))
                stack.callback(Path(settings.uds).unlink, missing_ok=True)
            else:
                listener = stack.enter_context(_tcp_socket(host, settings.port))
        except (OSError, UnicodeError) as error:
            place = settings.uds or f"{host}:{settings.port}"
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(
                f"Cannot listen on {place}: {reason}. Choose another with --host and --port."
            ) from None
        yield listener


def _tcp_socket(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    try:
        try:
            listener.bind(address)  # Without reuse, no other server can take it during the load.
        except OSError:
            _allow_reuse(listener)
            listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def _allow_reuse(listener: socket.socket) -> None:
    """Closing connections then keep no server from the port. On Windows, two could share it."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")


def _unix_socket(path: Path) -> socket.socket:
    if sys.platform == "win32":
        raise ConfigError("--uds needs Unix domain sockets. On Windows, use --port.")
    if path.is_socket():
        # A socket in use has the wrong type for this probe, even if it does not listen yet.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # Its server was killed.
                path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
    except OSError:
        listener.close()
        raise
    return listener


def _check_certificate(settings: HttpSettings) -> None:
    if settings.ssl_certfile is None:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(settings, name):
                raise ConfigError(f"--{name.replace('_', '-')} needs --ssl-certfile.")
        return
    if settings.ssl_cert_reqs and settings.ssl_ca_certs is None:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    except OSError as error:
        raise ConfigError(
            f"Cannot load the certificate ({error.strerror}). Check that --ssl-certfile and "
            "--ssl-keyfile name a matching pair of PEM files."
        ) from None
    for flag, check, value in (
        ("--ssl-ca-certs", context.load_verify_locations, settings.ssl_ca_certs),
        ("--ssl-ciphers", context.set_ciphers, settings.ssl_ciphers),
    ):
        try:
            if value is not None:
                check(value)
        except OSError as error:
            raise ConfigError(f"{flag} {value!r} cannot be used: {error}") from None


def _adopt_uvicorn_log(settings: HttpSettings) -> None:
    """Its lines then look like ours, and go where ours go."""
    ours, theirs = logging.getLogger("snugllm"), logging.getLogger("uvicorn")
    theirs.handlers = ours.handlers
    level = logging.getLevelName(settings.uvicorn_log_level.upper())
    theirs.setLevel(max(level, ours.getEffectiveLevel()))
    # The page asks for /memory every second.
    unlogged = {"/memory", *settings.disable_access_log_for_endpoints}

    def is_logged(record: logging.LogRecord) -> bool:
        _, _, target, _, status = cast("tuple[Any, ...]", record.args)
        return target.partition("?")[0] not in unlogged or bool(status >= 400)

    logging.getLogger("uvicorn.access").filters = [is_logged]


def _announce(listener: socket.socket, service: Service, settings: HttpSettings) -> None:
    place, is_local = f"unix:{settings.uds}", True
    if settings.uds is None:
        host, port = listener.getsockname()[:2]
        scheme = "http" if settings.ssl_certfile is None else "https"
        place = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        is_local = ipaddress.ip_address(host).is_loopback
    if settings.host is None and settings.uds is None:
        logger.info("Only this machine can connect, unlike with vLLM. --host 0.0.0.0 opens it up.")
    if not settings.api_key and not is_local:
        logger.warning("Anyone who can reach this machine can use the server. Set --api-key.")
    if settings.api_key and not settings.public_metrics:
        logger.info("/metrics needs the API key, unlike with vLLM. --public-metrics opens it.")
    queue = service.queue
    logger.info(
        "The queue holds %d requests and %s. The largest request is %s.",
        queue.max_requests,
        format_size(queue.max_bytes),
        format_size(queue.max_body_bytes),
    )
    logger.info("Serving %s on %s", service.names[0], place)
