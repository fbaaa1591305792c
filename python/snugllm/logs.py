"""Sends the package's log to stderr, unless the application has set logging up itself."""

import logging
import os
import sys

from snugllm.errors import ConfigError

_LEVEL_VARIABLES = ("SNUGLLM_LOGGING_LEVEL", "VLLM_LOGGING_LEVEL")


class _FallbackHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, and is silent once the root has handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and sys.stderr is not None:
            try:
                print(self.format(record), file=sys.stderr, flush=True)
            except (OSError, ValueError):
                self.handleError(record)


def log_only_warnings() -> None:
    """For a command whose own output says the rest. A level from the environment still holds."""
    if not any(map(os.environ.get, _LEVEL_VARIABLES)):
        logging.getLogger("snugllm").setLevel(logging.WARNING)


def configure_logging() -> None:
    logger = logging.getLogger("snugllm")
    if logger.handlers:
        return
    name = next((each for each in _LEVEL_VARIABLES if os.environ.get(each)), None)
    if name is not None:
        try:
            logger.setLevel(os.environ[name].upper())
        except ValueError:
            raise ConfigError(
                f"{name} must be DEBUG, INFO, WARNING, ERROR or CRITICAL, not {os.environ[name]!r}."
            ) from None
    elif logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    handler = _FallbackHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
