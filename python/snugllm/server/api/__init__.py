"""A file or folder for each protocol. Each translates its requests for the one service."""

from snugllm.server.api import openai

ROUTES = {**openai.ROUTES}
