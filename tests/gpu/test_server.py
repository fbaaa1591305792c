"""`snugllm serve` on the GPU, as a process."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.gpu.asking import LENGTHS, REQUESTS, SMALL, start
from tests.server.servers import ProcessServer, wait_until


def test_streams_equal_the_native_answers_while_one_client_leaves(tiny, tmp_path):
    with start(tiny(), device="cpu") as llm:
        expected = [each.outputs[0].text for each in llm.generate(REQUESTS, LENGTHS)]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with closing(ProcessServer(tiny(), tmp_path / "log", *flags, device="cuda")) as server:

        def stream(request, length):
            fields = {"stream": True, "max_tokens": length, "extra": {"ignore_eos": True}}
            return server.complete(request["prompt_token_ids"], **fields)

        def text(request, params):
            return "".join(each.choices[0].text for each in stream(request, params.max_tokens))

        with stream(REQUESTS[0], 400) as abandoned, ThreadPoolExecutor(len(REQUESTS)) as pool:
            next(abandoned)
            found = pool.map(text, REQUESTS, LENGTHS)
            abandoned.close()
            assert list(found) == expected
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        assert "cuda" in server.log
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
        assert "Traceback" not in server.log
