"""`snugllm serve`: a server for OpenAI's and Anthropic's clients."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys

from snugllm.cli.api_flags import add_api_flags, settings_from
from snugllm.cli.engine_flags import add_engine_flags, engine_arguments
from snugllm.config import EngineArgs
from snugllm.config.flags import json_value
from snugllm.errors import ConfigError
from snugllm.server.settings import ApiSettings, HttpSettings

_KEY_VARIABLES = ("SNUGLLM_API_KEY", "VLLM_API_KEY")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help="The address to listen on. Unset is 127.0.0.1: this machine only.")
    add("--port", type=int, help="Unset is 8000. 0 takes any free port, and logs it.")
    add("--uds", metavar="PATH", help="Listen on this Unix socket instead.")
    add(
        "--root-path", metavar="PREFIX", help="The prefix of each path at a proxy, stripped or not."
    )
    add(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help=f"Keys that all but /health asks for. Unset is {' or '.join(_KEY_VARIABLES)}.",
    )
    add("--public-metrics", action="store_true", help="Serve /metrics without the API key.")
    add(
        "--allowed-origins",
        nargs="+",
        metavar="ORIGIN",
        help="Web pages that may call the server besides its own and those on this machine, as "
        "words or a JSON list. * is all.",
    )
    add("--ssl-certfile", metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    add("--ssl-keyfile", metavar="FILE", help="The certificate's key, if it is in another file.")
    add("--ssl-ca-certs", metavar="FILE", help="The authorities that sign clients' certificates.")
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        help="A client's certificate is not asked for (0, the default), optional, or required.",
    )
    add("--ssl-ciphers", metavar="LIST", help="The ciphers up to TLS 1.2, in OpenSSL's format.")
    add(
        "--h11-max-incomplete-event-size",
        type=int,
        metavar="BYTES",
        help="The largest head of a request. Unset is 16 KiB.",
    )
    add(
        "--enable-request-id-headers",
        action="store_true",
        help="Answer with X-Request-Id: the request's own, or a new one.",
    )
    add("--disable-fastapi-docs", action="store_true", help="Serve no /docs and /openapi.json.")
    add(
        "--dev-mode",
        action=argparse.BooleanOptionalAction,
        default=os.environ.get("VLLM_SERVER_DEV_MODE", "").strip().lower() in ("1", "true"),
        help="Add /sleep, /wake_up, /reset_prefix_cache and the like, which any client may then "
        "use. So does VLLM_SERVER_DEV_MODE=1.",
    )
    add(
        "--shutdown-timeout",
        type=float,
        metavar="SECONDS",
        help="How long open requests may go on after SIGTERM. Unset is 30.",
    )
    add("--disable-uvicorn-access-log", action="store_true", help="Log no line for each request.")
    add(
        "--disable-access-log-for-endpoints",
        type=lambda text: [each.strip(' "[]') for each in text.split(",")],
        metavar="PATH,...",
        help="Log these paths only when they fail.",
    )
    add(
        "--uvicorn-log-level",
        choices=("critical", "error", "warning", "info", "debug"),
        help="The level of the HTTP layer's log. Unset is info.",
    )
    add_api_flags(parser)
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    args = EngineArgs.create(**engine_arguments(options))
    http = _http_settings(options)
    # Until the server takes this signal over, it stops the load. As a container's first process,
    # we would otherwise not get it at all.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from snugllm.server.http.launch import serve

    options.trust_request_priority = options.scheduling_policy is not None
    return serve(args, settings_from(ApiSettings, options), http)


def _http_settings(options: argparse.Namespace) -> HttpSettings:
    # A variable that is set and empty has most likely lost its key on the way.
    given = [os.environ[name] for name in _KEY_VARIABLES if name in os.environ]
    keys = options.api_key or list(filter(None, given))[:1] or given
    options.api_key = [key.strip() for key in keys]
    if not all(key and key.isprintable() for key in options.api_key):
        raise ConfigError(
            "An API key is empty or not printable. Check the variable that holds it. To serve "
            f"with no key, leave out --api-key and unset {' and '.join(_KEY_VARIABLES)}."
        )
    origins = options.allowed_origins
    if origins and origins[0].startswith("["):
        try:
            options.allowed_origins = [str(each) for each in json_value(" ".join(origins))]
        except argparse.ArgumentTypeError as error:
            raise ConfigError(f"In --allowed-origins, {error}.") from None
    settings = settings_from(HttpSettings, options)
    if not 0 <= settings.port < 2**16:
        raise ConfigError(f"--port must be from 0 to 65535, not {settings.port}.")
    if (size := settings.h11_max_incomplete_event_size) is not None and size <= 0:
        raise ConfigError(f"--h11-max-incomplete-event-size must be above 0, not {size}.")
    if not 0 <= settings.shutdown_timeout < math.inf:
        raise ConfigError("--shutdown-timeout must be a number of seconds, 0 or more.")
    return settings
