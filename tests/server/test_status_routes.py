from contextlib import closing

import openai
import pytest

import snugllm
from snugllm.server.api import ROUTES
from tests.server.servers import HELLO, MODEL, ThreadServer, assert_error

TIMES = (
    *("time_to_first_token", "e2e_request_latency", "request_time_per_output_token"),
    *(f"request_{phase}_time" for phase in ("queue", "inference", "prefill", "decode")),
)


def test_models_and_version(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 512)
    assert server.openai.models.retrieve(MODEL) == model
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.http.get("/version").json() == {"version": snugllm.__version__}


def test_memory_shows_the_plan_beside_live_use(server):
    reply = server.http.get("/memory").json()
    plan, usage = reply["plan"], reply["usage"]
    assert plan["max_queued_bytes"] == 8 << 20
    assert 0 < usage["weights_bytes"] <= plan["weights_bytes"]
    assert server.metric("snugllm:memory_bytes", category="weights") == usage["weights_bytes"]


def test_metrics_count_what_was_served(server):
    changes = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "inter_token_latency_seconds_count": 8,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "request_params_n_sum": 2,
        "request_params_max_tokens_sum": 10,
        **{f"{name}_seconds_count": 2 for name in TIMES},
        **dict.fromkeys(("num_preemptions_total", "mm_cache_hits_total"), 0),
    }

    def read():
        values = {name: server.metric(f"vllm:{name}", model_name=MODEL) for name in changes}
        return values, server.metric("vllm:request_success_total", finished_reason="length")

    before, finished = read()
    server.complete([9] * 40, n=2, temperature=1, max_tokens=5, extra={"ignore_eos": True})
    after, now_finished = read()
    assert {name: after[name] - before[name] for name in changes} == changes
    assert now_finished == finished + 2
    assert server.metric("vllm:iteration_tokens_total_count") >= 5
    assert server.metric("vllm:cache_config_info", block_size="16") == 1
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert server.metric(f"vllm:{name}", engine="0") == 0


@pytest.fixture(scope="module")
def guarded(tiny):
    api, http = {"trust_request_chat_template": True}, {"api_key": ("other", "secret")}
    with closing(ThreadServer(tiny("llama"), api, http)) as own:
        yield own


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", "Bearer", "secret", "Basic secret", b"\xe9"]
)
def test_the_key_guards_every_route_but_health(guarded, header):
    paths = guarded.http.get("/openapi.json", headers={"authorization": "Bearer secret"})
    routes = [(m, path) for path, methods in paths.json()["paths"].items() for m in methods]
    assert {path for _, path in routes} > ROUTES.keys()
    headers = {} if header is None else {"authorization": header}
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/"), ("get", "/x")]:
        response = guarded.http.request(method, path, headers=headers)
        if path in ("/health", "/ping"):
            assert response.status_code == 200
        else:
            assert_error(response, 401)


def test_any_listed_key_works(guarded):
    assert guarded.chat().choices
    assert guarded.openai.with_options(api_key="other").models.list().data
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="secre").models.list()


def test_a_browser_may_ask_first_without_the_key(guarded):
    headers = {"origin": "http://localhost:3000", "access-control-request-method": "POST"}
    assert guarded.http.options("/v1/completions", headers=headers).status_code == 200


def test_a_requests_template_runs_sandboxed(guarded):
    reply = guarded.chat(extra={"chat_template": "{{ messages[0].content }}"})
    assert reply.choices[0].message.content == guarded.complete("Hello").choices[0].text
    with pytest.raises(openai.BadRequestError):
        guarded.chat(extra={"chat_template": "{{ messages.__class__.__mro__ }}"})


def test_auto_tool_choice_is_refused_if_the_template_teaches_no_known_format(guarded):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        guarded.chat(HELLO, tools=tools, extra={"chat_template": "{{ tools }}{{ messages }}"})
