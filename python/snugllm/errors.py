"""The errors that snugllm raises. Each message names the cause and the cure."""


class SnugError(Exception):
    """Base of every error that is explained well enough to show without a traceback."""


class ConfigError(SnugError, ValueError):
    """An engine argument, or a combination of them, cannot work."""


class ModelError(SnugError, ValueError):
    """A model's files are missing, damaged or of a kind that is not supported."""


class RequestError(SnugError, ValueError):
    """One request is invalid. `param` names the field at fault, when there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(SnugError, RuntimeError):
    """The engine cannot serve: it is closed, asleep, or has failed."""


class StepError(EngineError):
    """A step failed, and with it the requests that were in it. The engine goes on."""
