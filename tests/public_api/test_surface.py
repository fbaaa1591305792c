"""Pins what the user docs show: exported names, signatures, fields, flags and routes.

Every line of surface.txt is a promise to users. After documenting something new, record it with
`python tests/public_api/test_surface.py`. A line that goes or changes needs an upgrade step in
CHANGELOG.md.
"""

import dataclasses
import enum
import inspect
from pathlib import Path
from unittest import mock

import snugllm
from snugllm import config, errors, sampling_params
from snugllm.cli import COMMANDS, command_parser
from snugllm.server.http.app import build_app
from snugllm.server.settings import HttpSettings

RECORD = Path(__file__).with_name("surface.txt")
# No page shows these members of public classes, so they may change.
UNDOCUMENTED = {
    "EngineArgs": {"create", "replace"},
    "MemoryPlan": {
        *("model", "backend_settings", "encoder_bytes", "require_structured_outputs"),
        "context_is_fitted",
        *("require_fit", "media", "model_name", "device", "backend", "tensor_parallel_size"),
        *("block_size", "num_blocks", "kv_cache_dtype", "max_queued_requests", "ledger"),
    },
    "RequestOutput": {"lora_request"},
    "SamplingParams": {"clone"},
}
UNDOCUMENTED_FLAGS = {"--input-file", "--output-file", "--no-enable-log-requests"}


def exported():
    yield from ((f"snugllm.{name}", getattr(snugllm, name)) for name in snugllm.__all__)
    for name in ("CompilationConfig", "CompilationMode", "CUDAGraphMode"):
        yield f"snugllm.config.{name}", getattr(config, name)
    yield "snugllm.sampling_params.RequestOutputKind", sampling_params.RequestOutputKind
    for name, value in inspect.getmembers(errors, inspect.isclass):
        yield f"snugllm.errors.{name}", value


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in kind)
        return
    if issubclass(kind, dict):
        yield from (f"{name}[{key!r}]" for key in kind.__annotations__)
        return
    if issubclass(kind, Exception):
        yield f"{name} derives from {', '.join(base.__name__ for base in kind.__bases__)}"
    members = {key: value for key, value in vars(kind).items() if not key.startswith("_")}
    if dataclasses.is_dataclass(kind):
        members |= {each.name: each for each in dataclasses.fields(kind) if each.name[0] != "_"}
    elif "__init__" in vars(kind):
        yield f"{name}{signature(kind)}"
    for key in members.keys() - UNDOCUMENTED.get(kind.__name__, set()):
        value = members[key]
        if isinstance(value, dataclasses.Field):
            has_default = value.default is not dataclasses.MISSING
            yield f"{name}.{key}" + (f" = {value.default!r}" if has_default else "")
        elif callable(method := getattr(kind, key)):
            yield f"{'async ' * inspect.iscoroutinefunction(method)}{name}.{key}{signature(method)}"
        else:
            yield f"{name}.{key}"


def python_lines():
    for name, value in exported():
        if not inspect.isclass(value):
            yield name + (signature(value) if callable(value) else "")
        elif name.endswith(f".{value.__name__}"):
            yield from class_lines(name, value)
        else:
            yield f"{name} is {value.__name__}"


def flag_lines():
    flags = {name: set(command_parser(name)._option_string_actions) for name in COMMANDS}
    shared = set.intersection(*(own for own in flags.values() if "--model" in own))
    yield from (f"flag of every command: {flag}" for flag in shared)
    for name, own in flags.items():
        yield from (f"flag of {name}: {flag}" for flag in own - shared - UNDOCUMENTED_FLAGS)


def route_lines():
    for route in build_app(mock.Mock(), HttpSettings()).routes:
        yield from (f"route: {method} {route.path}" for method in route.methods)


def surface():
    return sorted({*python_lines(), *flag_lines(), *route_lines()})


def test_the_public_surface_is_as_recorded():
    recorded, found = set(RECORD.read_text(encoding="utf-8").splitlines()), set(surface())
    assert sorted(recorded - found) == [], "These promises are broken."
    assert sorted(found - recorded) == [], "These are new. Record them, or make them private."


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", encoding="utf-8")
