"""The URL guard. Names resolve through a stub, and only this file's own server is ever reached."""

import gc
import socket
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from snugllm.errors import ConfigError, RequestError
from snugllm.media import download
from snugllm.media.fetch import Fetcher, on_hold
from tests.media.samples import data_url

BODY = bytes(range(256)) * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        route, _, target = self.path.partition("?")
        with suppress(OSError):
            if route == "/trickle":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
                while not self.server.stopping.wait(0.02):
                    self.wfile.write(b"x")
                return
            self.send_response({"/redirect": 302, "/loop": 302, "/missing": 404}.get(route, 200))
            self.send_header("Location", target or "/loop")
            if route == "/short":
                self.send_header("Content-Length", str(2 * len(BODY)))
            if route == "/huge":
                self.send_header("Content-Length", str(1 << 40))
            if route == "/gzip":
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(BODY)
            while route == "/endless":
                self.wfile.write(BODY)

    def log_message(self, *args):
        pass


@pytest.fixture
def site(monkeypatch):
    """Every name resolves to this server unless `site.names` says otherwise."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.names, server.lookups = [], {}, []
    server.stopping = threading.Event()
    server.url = lambda path, host="media.test": f"http://{host}:{server.server_port}{path}"
    connect = socket.socket.connect

    def resolve(host, port, *args, **kwargs):
        server.lookups.append(host)
        addresses = server.names.get(host, ["127.0.0.1"])
        if not addresses:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in addresses]

    def connect_only_here(self, address):
        assert address == server.server_address
        connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect_only_here)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.stopping.set()
    server.shutdown()
    server.server_close()


def fetch(url, domains=("media.test",), root=None, serving=True):
    source = Fetcher(root, domains, serving).load(url, "image")
    with source.open() as file:
        return file.read()


@pytest.mark.parametrize("serving", [False, True])
def test_a_listed_host_is_fetched_at_the_address_that_was_checked(site, serving):
    assert fetch(site.url("/redirect?/cat.png", "Media.Test"), serving=serving) == BODY
    assert site.seen[-1] == (f"media.test:{site.server_port}", "/cat.png")
    assert site.lookups.count("media.test") == len(site.seen) == 2


def test_a_local_address_is_refused_unless_listed(site):
    for host in ("media.test", "127.0.0.1"):
        with pytest.raises(RequestError, match=r"private or local.*allowed_media_domains"):
            fetch(site.url("/", host), domains=None)
    assert not site.seen
    assert fetch(site.url("/", "127.0.0.1"), domains=["127.0.0.1"]) == BODY


def test_which_addresses_count_as_public():
    private = ["10.1.2.3", "172.16.0.9", "192.168.1.9", "169.254.7.7", "100.64.0.9", "0.0.0.0"]
    private += ["224.0.0.9", "::1", "::", "fe80::9", "fc00::9", "fec0::9", "::10.1.2.3"]
    private += ["::ffff:10.1.2.3", "64:ff9b::10.1.2.3", "2002:a01:203::"]
    assert not any(map(download.is_public, private))
    assert all(map(download.is_public, ["93.1.2.3", "2a00::9", "64:ff9b::93.1.2.3"]))


def test_each_redirect_is_checked_again(site, monkeypatch):
    inner = site.url("/secret", "inner.test")
    with pytest.raises(RequestError, match=r"'inner.test' is not in allowed_media_domains"):
        fetch(site.url(f"/redirect?{inner}"))
    # With no list, this server stands in for a public host.
    monkeypatch.setattr(download, "is_public", lambda address: address == "127.0.0.1")
    site.names["inner.test"] = ["127.0.0.1", "127.0.0.2"]
    with pytest.raises(RequestError, match="private or local"):
        fetch(site.url(f"/redirect?{inner}"), domains=None)
    with pytest.raises(RequestError, match="not an http"):
        fetch(site.url("/redirect?file:///picture.png"), domains=None)
    assert all(path.startswith("/redirect") for _, path in site.seen)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "status 404"),
        ("/loop", "redirects more than 5"),
        ("/huge", "limit of 1 MiB"),
        ("/endless", "limit of 1 MiB"),
        ("/short", "could not be downloaded"),
        ("/gzip", "compressed"),
    ],
)
def test_bad_answers(site, monkeypatch, path, message):
    monkeypatch.setitem(download.MAX_DOWNLOAD_BYTES, "image", 1 << 20)
    with pytest.raises(RequestError, match=message):
        fetch(site.url(path))


def test_a_server_that_trickles_is_cut_off(site, monkeypatch):
    monkeypatch.setitem(download.DOWNLOAD_SECONDS, "image", 0.3)
    with pytest.raises(RequestError, match=r"more than 0\.3 seconds"):
        fetch(site.url("/trickle"))


@pytest.mark.parametrize(
    "url",
    ["", "cat.png", "ftp://media.test/", "http://", "http://[", "http://media.test:99999/",
     "http://gone.test/", "http://xn--/", "http://a\0b/", "http://media.test/\ud800",
     "data:image/png", "data:;base64,@@@", "data:;base64,é", "file://\0"],
    ids=ascii,
)  # fmt: skip
def test_malformed_urls_are_request_errors(site, tmp_path, url):
    site.names["gone.test"] = []
    with pytest.raises(RequestError):
        fetch(url, domains=None, root=str(tmp_path))
    assert not site.seen


def test_a_server_counts_downloads_and_offline_calls_keep_them_on_disk(site, tmp_path, monkeypatch):
    counted = []
    token = on_hold.set(counted.append)
    fetch(site.url("/"))
    on_hold.reset(token)
    assert sum(counted) == len(BODY)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = Fetcher(None, ["media.test"], serving=False).load(site.url("/"), "image")
    with source.open() as file:
        assert [file.name] == list(map(str, tmp_path.iterdir()))
    del source
    with pytest.raises(RequestError):
        fetch(site.url("/short"), serving=False)
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("serving", [False, True])
def test_data_urls_as_programs_write_them(serving):
    url = data_url(BODY)
    head, body = url.split(",")
    bodies = [
        body.rstrip("="),
        body.replace("+", "-").replace("/", "_"),
        body.replace("+", "%2B").replace("=", "%3D"),
        "\r\n".join(body[start : start + 76] for start in range(0, len(body), 76)),
    ]
    for each in [url, f"DATA:;BASE64,{body}", *(f"{head},{text}" for text in bodies)]:
        assert fetch(each, serving=serving) == BODY


def test_file_urls_stay_under_the_allowed_folder(tmp_path):
    root, sibling = tmp_path / "media", tmp_path / "media-private"
    for folder in (root, sibling):
        folder.mkdir()
        (folder / "a cat.png").write_bytes(BODY)
    (root / "link.png").symlink_to(sibling / "a cat.png")
    url = (root / "a cat.png").as_uri()
    assert fetch(url, root=str(root)) == BODY
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        fetch(url)
    for path in ("../media-private/a cat.png", "%2e%2e/media-private/a%20cat.png", "link.png"):
        with pytest.raises(RequestError, match="not a file under"):
            fetch(f"{root.as_uri()}/{path}", root=str(root))
    with pytest.raises(RequestError, match="not a regular file"):
        fetch(root.as_uri(), root=str(root))
    with pytest.raises(ConfigError, match="not a folder"):
        Fetcher(str(root / "absent"), None, True)
