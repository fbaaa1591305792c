"""Every failure as an HTTP status and a body in OpenAI's shape."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from snugllm.errors import EngineError, RequestError, SnugError, StepError

logger = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 1
_MAX_MESSAGE_LENGTH = 2000
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(SnugError):
    """A refusal with a status of its own. A plain 400 is a `RequestError`."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    @classmethod
    def of(cls, error: BaseException) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.param)
        if isinstance(error, StepError):
            return cls(500, str(error))
        if isinstance(error, EngineError):
            return cls(503, str(error))
        if isinstance(error, SnugError):
            return cls(400, str(error))
        logger.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The request failed unexpectedly. The server's log has the cause.")

    def body(self) -> dict[str, Any]:
        return {
            "error": {
                "message": _printable(str(self)),
                "type": _TYPES.get(self.status, "BadRequestError"),
                "param": self.param and _printable(self.param),
                "code": self.status,
            }
        }

    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": str(RETRY_AFTER_SECONDS)} if self.status == 429 else {}


def invalid_request(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    """The first field that pydantic refused. A check of the whole request names it as `param`."""
    if not errors[0]["loc"]:
        return RequestError(errors[0]["msg"], errors[0].get("ctx", {}).get("param"))
    # A union reports once for each member. The one that got furthest is the one meant.
    param = errors[0]["loc"][0]
    worst = max((e for e in errors if e["loc"][0] == param), key=lambda e: len(e["loc"]))
    path = ".".join(str(step) for step in worst["loc"] if not _names_a_type(str(step)))
    return RequestError(f"{path}: {worst['msg']}.", str(param))


def _names_a_type(step: str) -> bool:
    return step == "str" or "[" in step or step[:1].isupper()


def _printable(text: str) -> str:
    """Short and encodable, whatever part of the request it quotes."""
    return text[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
