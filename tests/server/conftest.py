from contextlib import closing

import pytest

from tests.server.scripts import TEMPLATE
from tests.server.servers import ThreadServer


@pytest.fixture(scope="session")
def server(tiny):
    """Its small queue lets the tests of overload fill it."""
    settings = {"max_queued_requests": 16, "max_queued_bytes": "8MiB", "max_num_batched_tokens": 64}
    with closing(ThreadServer(tiny("llama"), {"tool_call_parser": "hermes"}, **settings)) as shared:
        yield shared


@pytest.fixture(scope="session")
def agent_server(tiny):
    """For the protocols that agents speak. It takes the keys `secret` and `other`."""
    settings = {"chat_template": TEMPLATE, "max_queued_bytes": "2MiB"}
    with closing(
        ThreadServer(tiny("llama"), http={"api_key": ("secret", "other")}, **settings)
    ) as own:
        own.http.headers["authorization"] = "Bearer secret"
        yield own
