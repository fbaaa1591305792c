"""What a deployment puts around the server: a proxy's prefix, probes and operational routes."""

import logging
from contextlib import closing

import pytest

from tests.server.servers import ThreadServer, assert_error

KEY = {"authorization": "Bearer secret"}
SHORT = {"prompt": [9] * 40, "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def deployed(tiny):
    http = {
        "root_path": "/v1/",
        "api_key": ("secret",),
        "dev_mode": True,
        "enable_request_id_headers": True,
        "disable_access_log_for_endpoints": ("/load",),
    }
    with closing(ThreadServer(tiny("llama"), http=http, hf_token="hf_private")) as own:
        own.http.headers.update(KEY)
        yield own


@pytest.mark.parametrize("prefix", ["", "/v1"], ids=["stripped", "kept"])
def test_a_proxy_may_strip_the_prefix_or_keep_it(deployed, prefix):
    wrong = {"authorization": "none"}
    assert deployed.http.post(f"{prefix}/v1/completions", json=SHORT).status_code == 200
    assert_error(deployed.http.get(f"{prefix}/v1/models", headers=wrong), 401)
    assert_error(deployed.http.get(f"{prefix}/v1/models/health", headers=wrong), 401)
    assert deployed.http.post(f"{prefix}/ping", headers=wrong).status_code == 200
    assert deployed.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/v1"}]


def test_a_response_names_its_request(deployed):
    assert len(deployed.http.get("/health").headers["x-request-id"]) == 32
    answer = deployed.http.post("/v1/completions", json=SHORT, headers={"x-request-id": "mine"})
    assert answer.headers["x-request-id"] == "mine"


def test_the_access_log_leaves_out_the_paths_given(deployed, caplog):
    with caplog.at_level(logging.INFO, "uvicorn.access"):
        assert deployed.http.get("/load?x").json().keys() == {"server_load"}
        deployed.http.get("/version")
    assert "/version" in caplog.text and "/load" not in caplog.text


def test_operations_exist_only_in_development_mode(server):
    assert_error(server.http.post("/sleep"), 404)


def test_the_cache_can_be_reset_and_the_engine_put_to_sleep(deployed):
    def complete():
        return deployed.http.post("/v1/completions", json=SHORT)

    def num_cached():
        return complete().json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = complete().json()["choices"]
    assert num_cached() == 32
    assert deployed.http.post("/reset_prefix_cache").json() == {"success": True}
    assert num_cached() == 0
    assert_error(deployed.http.post("/sleep?level=3"), 400, "level")
    deployed.http.post("/sleep")
    assert deployed.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert deployed.usage()["weights_bytes"] == 0
    assert_error(complete(), 503, saying="asleep")
    deployed.http.post("/wake_up")
    assert complete().json()["choices"] == before


@pytest.mark.parametrize("form", ["text", "json"])
def test_server_info_holds_no_token(deployed, form):
    text = deployed.http.get("/server_info", params={"config_format": form}).text
    assert "max_model_len" in text and "hf_private" not in text
