"""The `snugllm` command. Each subcommand is a module, imported only when it is named."""

from __future__ import annotations

import argparse
import errno
import importlib
import os
import sys
from collections.abc import Sequence

from snugllm.errors import SnugError

COMMANDS = {
    "generate": "Complete a prompt, and stream the text to stdout.",
    "chat": "Talk to a model in the terminal.",
    "transcribe": "Turn recordings into text or subtitles.",
    "plan": "Show the memory that a model needs and its likely speed, without loading it.",
    "bench": "Measure a model's speed and peak memory on this machine.",
    "serve": "Serve a model over OpenAI's and Anthropic's APIs.",
    "run-batch": "Answer a file of requests in OpenAI's batch format.",
    "pack": "Write a model in the kernels' layout, so that it starts at once and can be paged.",
    "shard": "The same, by vLLM's name for it: sharded state.",
    "cache": "List or clear the cache of packed weights.",
}

_USAGE_ERROR, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    # Nothing here uses numpy's BLAS, whose threads would spin on our cores while it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except SnugError as error:
        print(f"snugllm: error: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except OSError as error:
        if error.errno != errno.ENOSPC and not isinstance(error, BrokenPipeError):
            raise
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader has gone, as `head` does.
            return _BROKEN_PIPE
        print("snugllm: error: The output's disk is full. Make room there.", file=sys.stderr)
        return _USAGE_ERROR


def command_parser(name: str) -> argparse.ArgumentParser:
    from snugllm.cli.parser import CommandParser

    module = importlib.import_module(
        f"{__name__}.{'pack' if name == 'shard' else name.replace('-', '_')}"
    )
    parser = CommandParser(prog=f"snugllm {name}", description=COMMANDS[name])
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def _run(argv: list[str]) -> int:
    name = argv[0].replace("_", "-") if argv else "--help"
    if name in COMMANDS:
        from snugllm.logs import configure_logging

        options = command_parser(name).parse_args(argv[1:])
        configure_logging()
        return int(options.run(options))
    if name in ("-v", "--version"):
        from snugllm import __version__

        print(__version__)
        return 0
    if name in ("-h", "--help", "help"):
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else _USAGE_ERROR
    from snugllm.config.spelling import did_you_mean

    hint = did_you_mean(name, COMMANDS)
    raise SnugError(f"There is no command {argv[0]!r}.{hint}\n\n{_overview()}")


def _overview() -> str:
    commands = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: snugllm COMMAND MODEL [options]\n\ncommands:\n{commands}\n\n"
        "`snugllm COMMAND --help` lists a command's options, and `snugllm --version` the version."
    )
