"""`snugllm plan`: what a model would take, before any weight is downloaded."""

import argparse
import json
import sys

from snugllm.cli.engine_flags import add_engine_flags, engine_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    parser.add_argument(
        "--serving", action="store_true", help="Plan for `serve` or `run-batch`, with their queue."
    )
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    """0 if the plan fits, and 1 if not."""
    from snugllm.memory import plan
    from snugllm.memory.table import draw_table

    result = plan(serving=options.serving, **engine_arguments(options))
    if options.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        unicode = (sys.stdout.encoding or "").lower().startswith("utf")
        print(draw_table(result, blocks=unicode, flags=True))
    return 0 if result.fits else 1
