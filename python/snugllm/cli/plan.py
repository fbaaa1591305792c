"""`snugllm plan`: a model's memory and likely speed, before any weight is downloaded."""

import argparse
import json
import sys

from snugllm.cli.engine_flags import add_engine_flags, engine_arguments
from snugllm.config.kinds import Size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    parser.add_argument(
        "--serving", action="store_true", help="Plan for `serve` or `run-batch`, with their queue."
    )
    parser.add_argument(
        "--memory-bandwidth",
        type=_bandwidth,
        metavar="SIZE",
        help="The bytes a second that the device reads, such as 300GB, for the expected speed. "
        "Unset is measured, on this machine's CPU.",
    )
    add_engine_flags(parser)


def _bandwidth(text: str) -> int:
    try:
        return Size(minimum=1 << 20)(text.removesuffix("/s"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(options: argparse.Namespace) -> int:
    """0 if the plan fits, and 1 if not."""
    from snugllm.memory import plan
    from snugllm.memory.table import draw_table

    result = plan(serving=options.serving, **engine_arguments(options))
    if options.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        unicode = (sys.stdout.encoding or "").lower().startswith("utf")
        speeds = result.speed_range(options.memory_bandwidth) if result.fits else None
        print(draw_table(result, blocks=unicode, flags=True, speeds=speeds))
    return 0 if result.fits else 1
