"""Which pages may use the server, and what callers with different keys can learn of each other."""

from contextlib import closing

import pytest
from starlette.datastructures import Headers

from snugllm.server.http.origins import OriginGuard
from snugllm.server.settings import HttpSettings
from tests.server.servers import HELLO, ThreadServer, assert_error

SHORT = {"prompt": "Hi", "max_tokens": 1}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://app.test"},
        {"origin": "null"},
        {"origin": "http://localhost.app.test"},
        {"origin": "http://127.0.0.1.app.test"},
        {"origin": "http://["},
        {"host": "app.test"},
        {"host": "app.test:8000", "origin": "http://app.test:8000"},
    ],
)
def test_a_foreign_page_is_refused_with_or_without_a_preflight(server, headers):
    before = server.metric("vllm:prompt_tokens_total")
    plain = headers | {"content-type": "text/plain"}
    for response in (
        server.http.post("/v1/completions", json=SHORT, headers=plain),
        server.http.get("/v1/models", headers=headers),
        server.http.options("/tokenize", headers=plain | {"access-control-request-method": "POST"}),
    ):
        assert_error(response, 403, saying="--allowed-origins")
        assert "access-control-allow-origin" not in response.headers
    assert server.metric("vllm:prompt_tokens_total") == before


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://[::1]", "https://127.0.0.2"])
def test_a_page_on_this_machine_is_served(server, origin):
    response = server.http.post("/v1/completions", json=SHORT, headers={"origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    ("settings", "host", "origin", "allowed"),
    [
        ({"allowed_origins": ("https://App.test/",)}, "localhost", "https://app.test", True),
        ({"allowed_origins": ("https://app.test",)}, "localhost", "http://app.test", False),
        ({"allowed_origins": ("https://app.test",)}, "app.test", None, True),
        ({"allowed_origins": ("*",)}, "any.test", "https://app.test", True),
        ({"api_key": ("k",)}, "llm.test", "https://llm.test", True),
        ({"api_key": ("k",)}, "llm.test", "https://app.test", False),
        ({"host": "0.0.0.0"}, "llm.test:8000", None, True),
        ({"host": "0.0.0.0"}, "llm.test:8000", "http://llm.test:8000", False),
        ({"host": "0.0.0.0"}, "192.0.2.7:8000", "http://192.0.2.7:8000", True),
        ({"host": "0.0.0.0"}, "192.0.2.7:8000", "http://192.0.2.8", False),
        ({"host": "0.0.0.0"}, "attic:8000", "http://attic:8000", True),
        ({"host": "0.0.0.0"}, "attic.local", "http://attic.local", True),
        ({"host": "::1"}, "llm.test", None, False),
        ({"uds": "socket"}, "llm.test", None, True),
    ],
)
def test_what_the_settings_allow(settings, host, origin, allowed):
    headers = Headers({"host": host} | ({"origin": origin} if origin else {}))
    assert (OriginGuard(None, HttpSettings(**settings))._problem(headers) is None) == allowed


def test_each_key_has_its_own_prefix_cache(tiny):
    bodies = {
        "/v1/completions": {"prompt": [9] * 40},
        "/v1/chat/completions": {"messages": HELLO * 4},
    }
    with closing(ThreadServer(tiny("llama"), http={"api_key": ("a", "b")})) as own:

        def is_cached(path, key, salt):
            body = bodies[path] | {"max_tokens": 1, "cache_salt": salt}
            reply = own.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        callers = [(key, salt) for key in "ab" for salt in (None, "", "salt")]
        for path in bodies:
            assert not any(is_cached(path, *each) for each in callers)
            assert all(is_cached(path, *each) for each in callers)
