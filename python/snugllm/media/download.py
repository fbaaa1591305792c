"""Downloads over http(s) without letting a URL reach into the private network.

Each hop's host is resolved once and checked, and the connection goes to the checked address, so
a name cannot change its answer in between. Proxies are not used, since they would resolve it anew.
"""

from __future__ import annotations

import ipaddress
import socket
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import httpx

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError
from snugllm.media.decoding.limits import check_bytes

MAX_DOWNLOAD_BYTES: Mapping[Modality, int] = {
    "image": 128 << 20,
    "video": 1 << 30,
    "audio": 512 << 20,
}
DOWNLOAD_SECONDS: Mapping[Modality, float] = {"image": 30, "video": 120, "audio": 120}
MAX_REDIRECTS = 5

_CONNECT_SECONDS = 5.0
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "snugllm"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def download(url: str, modality: Modality, domains: Sequence[str]) -> Generator[bytes, None, None]:
    """Yields the body. With `domains`, only those hosts are reached, at any address."""
    deadline = _Deadline(DOWNLOAD_SECONDS[modality])
    try:
        with (
            closing(deadline),
            httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0)) as transport,
        ):
            target = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                with closing(_get(transport, target, domains, deadline)) as response:
                    if not response.has_redirect_location:
                        yield from _body(response, modality)
                        deadline.remaining()
                        return
                    target = target.join(response.headers["location"])
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, OverflowError) as error:
        deadline.remaining()
        raise RequestError(f"it could not be downloaded: {error!s:.200}.") from None
    raise RequestError(f"its URL redirects more than {MAX_REDIRECTS} times.")


def is_public(address: str) -> bool:
    """False for private, loopback, link-local and reserved addresses, however they are wrapped."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        translated = ipaddress.IPv4Address(ip.packed[12:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


class _Deadline:
    """Shuts the connection when time is up, which also stops a server that trickles bytes."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(seconds, self._expire)
        self._timer.daemon = True
        self._timer.start()

    def remaining(self) -> float:
        left = self._end - time.monotonic()
        if left <= 0:
            raise RequestError(
                f"its download took more than {self._seconds:g} seconds. Send it as a data: URL."
            )
        return left

    def watch(self, event: str, info: Mapping[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # A duplicate, because TLS takes the original over.
            self._sockets.append(info["return_value"].get_extra_info("socket").dup())

    def close(self) -> None:
        self._timer.cancel()
        for each in self._sockets:
            each.close()

    def _expire(self) -> None:
        self._end = 0
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def _get(
    transport: httpx.HTTPTransport, url: httpx.URL, domains: Sequence[str], deadline: _Deadline
) -> httpx.Response:
    headers = {**_HEADERS, "Host": url.netloc.decode()}
    failure: Exception = OSError("the host has no address")
    for address in _addresses(url, domains):
        left = deadline.remaining()
        extensions = {
            "sni_hostname": url.raw_host.decode(),
            "timeout": httpx.Timeout(left, connect=min(left, _CONNECT_SECONDS)).as_dict(),
            "trace": deadline.watch,
        }
        pinned = url.copy_with(host=address)
        request = httpx.Request("GET", pinned, headers=headers, extensions=extensions)
        if url.userinfo:
            request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
        try:
            return transport.handle_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            failure = error
    raise failure


def _addresses(url: httpx.URL, domains: Sequence[str]) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
        raise RequestError(f"{str(url)!r:.200} is not an http(s) URL with a valid host and port.")
    host = url.raw_host.decode()
    names = {_plain(host), _plain(url.host)}
    if domains and names.isdisjoint(map(_plain, domains)):
        raise RequestError(
            f"the host {host!r:.200} is not in allowed_media_domains (--allowed-media-domains)."
        )
    port = url.port or (443 if url.scheme == "https" else 80)
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not domains and not all(map(is_public, found)):
        raise RequestError(
            f"the host {host!r:.200} has a private or local address. To allow it, list it in "
            "allowed_media_domains (--allowed-media-domains)."
        )
    return list(dict.fromkeys(found))


def _plain(host: str) -> str:
    return host.lower().strip("[]").rstrip(".")


def _body(response: httpx.Response, modality: Modality) -> Generator[bytes, None, None]:
    if response.status_code != 200:
        raise RequestError(f"its URL answered with HTTP status {response.status_code}.")
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError("its server compressed it, though asked not to. Send it as a data: URL.")
    limit = MAX_DOWNLOAD_BYTES[modality]
    stated = response.headers.get("content-length", "")
    check_bytes(modality, int(stated) if stated.isdecimal() else 0, limit)
    for chunk in response.iter_raw():
        check_bytes(modality, response.num_bytes_downloaded, limit)
        yield chunk
