"""OpenAI's Responses API, as a translation onto chat completions."""

from snugllm.server.api.responses import create, protocol
from snugllm.server.api.route import Route

ROUTES = {
    "/v1/responses": Route(protocol.ResponsesRequest, create.create, in_batches=True),
    "/v1/responses/input_tokens": Route(protocol.ResponsesRequest, create.count_tokens),
}
