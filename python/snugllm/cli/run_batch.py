"""`snugllm run-batch`: answers a file of requests in OpenAI's batch format."""

from __future__ import annotations

import argparse
import signal

from snugllm.cli.api_flags import add_api_flags, settings_from
from snugllm.cli.engine_flags import add_engine_flags, engine_arguments
from snugllm.config import EngineArgs
from snugllm.server.settings import ApiSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("files")
    files.add_argument(
        "-i", "--input-file", required=True, metavar="FILE", help="The requests. - is stdin."
    )
    files.add_argument(
        "-o", "--output-file", required=True, metavar="FILE", help="The results. - is stdout."
    )
    files.add_argument(
        "--encoding",
        type=_encoding,
        help="That of the requests, such as cp1252 or cp949. Unset is UTF-8, UTF-16 or UTF-32.",
    )
    existing = files.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume", action="store_true", help="Keep the results in the file, and add the rest."
    )
    existing.add_argument(
        "--overwrite", action="store_true", help="Discard the results in the file."
    )
    add_api_flags(parser)
    add_engine_flags(parser)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding, as cp1252 is") from None
    return name


def run(options: argparse.Namespace) -> int:
    # Lines of statistics would break up the progress bar.
    args = EngineArgs.create(**{"disable_log_stats": True} | engine_arguments(options))
    # Passing it on as SIGINT would not do, because a background job ignores that.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from snugllm.batch.runner import run_batch

    return run_batch(
        args,
        settings_from(ApiSettings, options),
        options.input_file,
        options.encoding,
        options.output_file,
        "resume" if options.resume else "overwrite" if options.overwrite else "new",
    )
