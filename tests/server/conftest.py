from contextlib import closing

import pytest

from tests.server.servers import ThreadServer


@pytest.fixture(scope="session")
def server(tiny):
    """Its small queue lets the tests of overload fill it."""
    settings = {"max_queued_requests": 16, "max_queued_bytes": "8MiB", "max_num_batched_tokens": 64}
    with closing(ThreadServer(tiny("llama"), {"tool_call_parser": "hermes"}, **settings)) as shared:
        yield shared
