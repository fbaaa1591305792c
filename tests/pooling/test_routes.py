"""The routes give what the Python API does, and hold no more than the queue allows."""

import base64
import contextlib
import json
import signal

import numpy as np
import pytest

from snugllm.cli import main
from tests.pooling.texts import MIXED, embed, score, start
from tests.server.servers import HELLO, MODEL, ThreadServer, assert_error, wait_until

ARGS = {"dtype": "float32", "max_model_len": 400, "max_queued_bytes": "8MiB"}


@pytest.fixture(scope="module")
def server(plain):
    with contextlib.closing(ThreadServer(plain("BertModel"), **ARGS)) as server:
        yield server


@pytest.fixture(scope="module")
def vectors(plain):
    with start(plain("BertModel")) as llm:
        return embed(llm)


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}])
def test_openais_client_gets_the_vectors(server, vectors, fields):
    reply = server.openai.embeddings.create(model=MODEL, input=MIXED, **fields)
    assert np.array_equal([each.embedding for each in reply.data], vectors)
    assert [each.index for each in reply.data] == list(range(len(MIXED)))
    ids = [server.service.tokenizer.encode(each) for each in MIXED]
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert server.openai.embeddings.create(model=MODEL, input=ids, **fields).data == reply.data
    (short,) = server.openai.embeddings.create(model=MODEL, input=ids[0], dimensions=8).data
    assert np.allclose(short.embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]))


def test_base64_can_be_halved_and_pooling_gives_each_token(server, vectors):
    body = {"input": MIXED[0], "encoding_format": "base64", "embed_dtype": "float16"}
    (found,) = server.http.post("/v1/embeddings", json=body | {"endianness": "big"}).json()["data"]
    assert base64.b64decode(found["embedding"]) == vectors[0].astype(">f2").tobytes()
    reply = server.http.post("/pooling", json={"input": MIXED[2], "task": "token_embed"}).json()
    assert np.shape(reply["data"][0]["data"]) == (reply["usage"]["prompt_tokens"], 64)


def test_a_reranker_scores_ranks_and_classifies(plain):
    folder = plain("BertForSequenceClassification", num_labels=1)
    with start(folder) as llm:
        expected, (alone,) = score(llm, "cat", MIXED).tolist(), llm.classify("cat")
    with contextlib.closing(ThreadServer(folder, **ARGS)) as server:
        for path, names in (("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "items"))):
            reply = server.http.post(path, json=dict(zip(names, ("cat", MIXED), strict=True)))
            assert [each["score"] for each in reply.json()["data"]] == expected
        body = {"model": MODEL, "query": "cat", "documents": MIXED, "top_n": 3}
        assert server.http.post("/v2/rerank", json=body).json()["results"] == [
            {"index": int(i), "document": {"text": MIXED[i]}, "relevance_score": expected[i]}
            for i in np.argsort(expected)[::-1][:3]
        ]
        body = {"query": "the cat sat", "documents": ["on a mat 서울"], "max_tokens_per_query": 2}
        for kept, count in (("on a", 2), ("on a mat ", 6)):
            cut = server.http.post("/rerank", json=body | {"max_tokens_per_doc": count}).json()
            whole = server.http.post("/rerank", json={"query": "the", "documents": [kept]}).json()
            assert cut["results"][0]["relevance_score"] == whole["results"][0]["relevance_score"]
        (found,) = server.http.post("/classify", json={"input": "cat"}).json()["data"]
        assert (found["label"], found["probs"]) == ("LABEL_0", alone.outputs.probs)
        assert_error(server.http.post("/v1/embeddings", json={"input": "a"}), 400, saying="convert")


@pytest.mark.parametrize(
    ("path", "body", "status", "saying"),
    [
        ("/v1/embeddings", {"input": []}, 400, "empty"),
        ("/v1/embeddings", {"input": ["a", "b " * 500]}, 400, "input[1]"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/v1/embeddings", {"input": "a", "priority": 1 << 40}, 400, "priority"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "other"),
        ("/v1/embeddings", {"input": ["a"] * 5000}, 413, "max-queued-bytes"),
        ("/pooling", {"input": [[5] * 400] * 9, "task": "token_embed"}, 413, "max-queued-bytes"),
        ("/v1/embeddings", {}, 400, "input or messages"),
        ("/v1/embeddings", {"messages": HELLO}, 400, "no chat template"),
        ("/v1/embeddings", {"input": "a", "chat_template": "{{ 1 }}"}, 400, "--trust-request"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, 400, "padding"),
        ("/rerank", {"query": "a", "documents": "b", "instruction": "c"}, 400, "instruction"),
        ("/rerank", {"query": "a", "documents": "b", "max_tokens_per_doc": -1}, 400, "per_doc"),
        ("/rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("/rerank", {"query": "a", "documents": [""] * 20_000}, 413, "max-queued-bytes"),
        ("/v1/completions", {"prompt": "a"}, 400, "/v1/embeddings"),
        ("/v1/chat/completions", {"messages": HELLO}, 400, "/v1/embeddings"),
    ],
)
def test_a_bad_request_is_refused_before_it_runs(server, path, body, status, saying):
    before = server.metric("vllm:prompt_tokens_total")
    assert_error(server.http.post(path, json=body), status, saying=saying)
    assert server.metric("vllm:prompt_tokens_total") == before
    server.wait_until_idle()


def test_a_client_that_hangs_up_stops_its_work(server):
    before = server.metric("vllm:prompt_tokens_total")
    with server.stepping() as gate:
        with server.send({"input": [[5] * 400] * 200}, "/v1/embeddings"):
            assert gate.reached.wait(60)
        wait_until(lambda: server.service.queue.num_requests == 0)
    server.wait_until_idle()
    assert server.service.async_engine.stats.prompt_tokens < before + 4000


def test_run_batch_embeds_and_ranks(plain, vectors, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    bodies = {
        "/v1/embeddings": {"input": MIXED},
        "/rerank": {"query": MIXED[3], "documents": MIXED},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": it}) for url, it in bodies.items()]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    files = ["-i", str(source), "-o", str(target), "--model", str(plain("BertModel"))]
    assert main(["run-batch", *files, "--dtype=float32", "--device=cpu"]) == 0
    results = map(json.loads, target.read_text().splitlines())
    found = {each["custom_id"]: each["response"]["body"] for each in results}
    assert np.array_equal([each["embedding"] for each in found["/v1/embeddings"]["data"]], vectors)
    assert found["/rerank"]["results"][0]["index"] == 3
