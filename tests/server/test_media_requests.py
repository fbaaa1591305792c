"""Media through the server. Every URL leads to a server of the test's own, on loopback."""

import base64
import http.server
import io
import socket
import threading
import wave
from contextlib import closing

import openai
import pytest

from snugllm import LLM, SamplingParams
from tests.models.samples import picture, sound
from tests.server.servers import MODEL, ThreadServer, answer_on, assert_error, wait_until


def png(seed=0):
    picture(80, 60, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def answer(server, url):
    return server.chat(asking(url), logprobs=True).choices[0]


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["host"].partition(":")[0])
        body = png() + bytes(8 << 20) if self.path == "/huge" else png()
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("location", f"http://inside.test:{self.server.server_port}/")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """Every host name resolves to this site."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    with http.server.HTTPServer(("127.0.0.1", 0), Pictures) as site:
        site.hosts, site.handle_error = [], lambda *_: None
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def strict(tiny):
    with closing(ThreadServer(tiny("gemma3"), max_queued_requests=4)) as own:
        yield own


@pytest.fixture(scope="module")
def lenient(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    allowed = {"allowed_local_media_path": str(folder), "allowed_media_domains": ["listed.test"]}
    with closing(ThreadServer(tiny("gemma3"), max_queued_bytes="4MiB", **allowed)) as own:
        own.folder = folder
        yield own


def test_a_data_url_gives_the_offline_answer(strict, tiny):
    messages = asking(data_url(png()))
    with LLM(tiny("gemma3"), max_model_len=512, num_threads=1, device="cpu") as llm:
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
        (expected,) = llm.chat(messages, params, use_tqdm=False)
    choice = answer(strict, data_url(png()))
    assert choice.message.content == expected.outputs[0].text
    total = sum(each.logprob for each in choice.logprobs.content)
    assert total == pytest.approx(expected.outputs[0].cumulative_logprob)
    assert answer(strict, data_url(png(seed=1))) != choice
    tokens = strict.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens == expected.prompt_token_ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [5, 2000])
def test_a_damaged_image_is_a_400_before_any_event(strict, stream, size):
    with pytest.raises(openai.BadRequestError):
        strict.chat(asking(data_url(png(seed=2)[:size])), stream=stream)
    strict.wait_until_idle()


def test_images_past_a_full_queue_are_never_looked_at(strict):
    def send(seed):
        body = {"messages": asking(data_url(png(seed))), "max_tokens": 4}
        return strict.send(body, "/v1/chat/completions")

    before = strict.metric("vllm:mm_cache_queries_total")
    with strict.stepping():
        accepted = [send(seed) for seed in range(10, 14)]
        wait_until(lambda: strict.service.queue.num_requests == 4)
        for seed in range(20, 70):
            response = answer_on(send(seed))
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert [answer_on(each).status_code for each in accepted] == [200] * 4
    assert strict.metric("vllm:mm_cache_queries_total") == before + 4


def test_files_are_read_only_under_the_allowed_folder(strict, lenient, tmp_path):
    inside, outside = lenient.folder / "a.png", tmp_path / "b.png"
    for path in (inside, outside):
        path.write_bytes(png())
    assert answer(lenient, inside.as_uri()) == answer(lenient, data_url(png()))
    for server, url in [
        (strict, inside.as_uri()),
        (strict, str(inside)),
        (lenient, outside.as_uri()),
    ]:
        with pytest.raises(openai.BadRequestError):
            answer(server, url)


def test_a_private_address_is_fetched_only_if_its_host_is_listed(strict, lenient, site):
    listed, inside = (f"http://{name}.test:{site.server_port}" for name in ("listed", "inside"))
    assert answer(lenient, listed) == answer(lenient, data_url(png()))
    for server, url in [(strict, listed), (lenient, inside), (lenient, f"{listed}/moved")]:
        with pytest.raises(openai.BadRequestError, match=r"allowed.media.domains"):
            answer(server, url)
    assert site.hosts == ["listed.test"] * 2


def test_a_download_counts_against_the_queue(lenient, site):
    body = {"messages": asking(f"http://listed.test:{site.server_port}/huge")}
    assert_error(lenient.http.post("/v1/chat/completions", json=body), 413)
    lenient.wait_until_idle()


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes((sound(16_000 * seconds) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def test_transcriptions(tiny):
    with closing(ThreadServer(tiny("whisper"), max_model_len=None)) as server:

        def transcribe(data=None, **fields):
            return server.openai.audio.transcriptions.create(
                model=MODEL,
                file=("sound.wav", data or wav(5)),
                extra_body={"max_completion_tokens": 6},
                **fields,
            )

        whole = transcribe()
        assert whole.text and whole.usage.seconds == 5
        assert transcribe(response_format="text") == whole.text
        *deltas, done = transcribe(stream=True)
        assert "".join(each.delta for each in deltas) == done.text == whole.text
        assert sum(bool(each.delta) for each in deltas) == 3  # The model's window is two seconds.
        for fields in ({"language": "xx"}, {"response_format": "srt"}, {"data": b"not a sound"}):
            with pytest.raises(openai.BadRequestError):
                transcribe(**fields)
        assert_error(server.http.post("/v1/audio/transcriptions", json={}), 400, "file")
