"""Anthropic's Messages API, as a translation onto chat completions."""

from snugllm.server.api.anthropic import messages, protocol
from snugllm.server.api.route import Route

ROUTES = {
    "/v1/messages": Route(
        protocol.MessagesRequest, messages.create, error_body=messages.error_body
    ),
    "/v1/messages/count_tokens": Route(
        protocol.CountRequest, messages.count_tokens, error_body=messages.error_body
    ),
}
