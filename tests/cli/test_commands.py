import io
import os
import signal
import subprocess
import sys

import pytest

from snugllm import LLM, SamplingParams, __version__
from snugllm.cli import COMMANDS, main

FLAGS = ["--device", "cpu", "--num-threads", "1", "--temperature", "0", "--max-tokens", "12"]
GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), device="cpu", num_threads=1) as llm:
        yield llm


@pytest.fixture
def run(capsys, monkeypatch):
    def run_(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        return main([str(each) for each in words]), *capsys.readouterr()

    return run_


def launch(*words):
    command = [sys.executable, "-m", "snugllm", *map(str, words)]
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    )


def reply(llm, *turns):
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return llm.chat(messages, GREEDY)[0].outputs[0].text


def test_text_goes_to_stdout_and_logs_to_stderr(tiny, llm):
    process = launch("generate", tiny("llama"), "--prompt", "the rain", *FLAGS)
    out, err = process.communicate()
    assert process.returncode == 0
    assert (
        out.decode().removesuffix(os.linesep) == llm.generate("the rain", GREEDY)[0].outputs[0].text
    )
    assert b"KV cache" in err


def test_generate_from_stdin_and_through_the_template(run, tiny, llm):
    words = ("generate", tiny("llama"), "--chat", "--prompt", "-", *FLAGS)
    assert run(*words, stdin="café".encode("utf-16"))[:2] == (0, reply(llm, "café") + "\n")


@pytest.mark.parametrize("words", [("generate", "--prompt", "-"), ("chat",)])
def test_stdin_that_is_not_unicode_is_refused(run, tiny, words):
    status, out, err = run(*words, tiny("llama"), *FLAGS, stdin="café\n".encode("cp1252"))
    assert (status, out) == (2, "")
    assert "is not UTF-8 text. Save it as UTF-8." in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_keeps_its_history_until_reset(run, tiny, llm, encoding):
    typed = "one\r\n\r\ntwo\r\n/reset\r\ntwo\r\n/exit\r\nunread\r\n".encode(encoding)
    first = reply(llm, "one")
    expected = f"{first}\n{reply(llm, 'one', first, 'two')}\n{reply(llm, 'two')}\n"
    assert run("chat", tiny("llama"), *FLAGS, stdin=typed)[:2] == (0, expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "No prompt"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "word " * 100, "--max-model-len", "32"], "max_model_len"),
        (["--prompt", "a", "--temperature", "-1"], "temperature"),
        (["--prompt", "a", "--memory-budget", "10MiB"], "does not fit"),
        (["--prompt", "a", "--hf-overrides.architectures", '["Other"]'], "Other"),
    ],
)
def test_errors_are_one_message(run, tiny, words, message):
    status, out, err = run("generate", tiny("llama"), "--device", "cpu", *words)
    assert (status, out) == (2, "")
    assert message in err.partition("snugllm: error: ")[2]


def test_help_and_version(run):
    assert run("--version")[:2] == (0, f"{__version__}\n")
    assert all(name in run("--help")[1] for name in COMMANDS)
    assert "Did you mean 'generate'" in run("genrate")[2]
    assert run()[0] == 2


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close the pipe", 141)])
def test_stopping_a_stream_leaves_no_traceback(tiny, how, status):
    endless = ["--ignore-eos", "--hf-overrides.max_position_embeddings=1m", "--max-tokens", "900k"]
    with launch("generate", tiny("llama"), "--prompt", "a", *FLAGS, *endless) as process:
        assert process.stdout.read(1)
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == status


def test_a_full_disk_under_stdout_is_one_message():
    environment = {key: it for key, it in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "snugllm", "cache"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment)
    assert done.returncode == 2 and done.stderr.count(b"\n") == 1
