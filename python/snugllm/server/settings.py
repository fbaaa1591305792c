"""The server's own settings. The engine's are in `EngineArgs`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from snugllm.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    """How requests are understood, in the server and in a batch alike."""

    served_model_name: tuple[str, ...] = ()
    lora_modules: tuple[str, ...] = ()
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    trust_request_priority: bool = True
    """Whether a request may go ahead of those that name no priority."""
    chat_template_content_format: str = "auto"
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    enable_force_include_usage: bool = False
    sse_keep_alive_interval: float = 0
    fingerprint_mode: str = "full"
    fingerprint_value: str | None = None

    def __post_init__(self) -> None:
        mode, has_value = self.fingerprint_mode, self.fingerprint_value is not None
        # Any other mode was chosen over the value, as on a command line over a config file.
        if (mode == "custom" and not has_value) or (mode == "full" and has_value):
            raise ConfigError("--fingerprint-value and --fingerprint-mode custom need each other.")


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str | None = None
    port: int = 8000
    uds: str | None = None
    root_path: str = ""
    api_key: tuple[str, ...] = field(default=(), repr=False)
    public_metrics: bool = False
    allowed_origins: tuple[str, ...] = ()
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    h11_max_incomplete_event_size: int | None = None
    enable_request_id_headers: bool = False
    disable_fastapi_docs: bool = False
    dev_mode: bool = False
    shutdown_timeout: float = 30
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: tuple[str, ...] = ()
    uvicorn_log_level: str = "info"
