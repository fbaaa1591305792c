"""`snugllm cache`: lists the weight cache, or clears it."""

import argparse
import time
from contextlib import suppress

from snugllm.config.files import read_json
from snugllm.config.sharded import PACKED
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.weights import CODINGS
from snugllm.weights.packed.cache import Listed, WeightCache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", default="list", metavar="{list,clear}", help="The default is list."
    )
    parser.add_argument(
        "text", nargs="?", default="", help="Only the models whose names hold this."
    )


def run(options: argparse.Namespace) -> int:
    cache, text = WeightCache(), options.text
    if options.action not in ("list", "clear"):
        if text:
            raise ConfigError(f"{options.action!r} is no action. Give list or clear.")
        text = options.action
    titled = [(each, _title(each)) for each in reversed(cache.entries())]
    found = [(entry, title) for entry, title in titled if text.lower() in title.lower()]
    for entry, title in found:
        state = "in use" * entry.is_in_use
        if options.action == "clear":
            state = "removed" if cache.remove(entry) else f"kept, {state or 'not removable'}"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(f"{format_size(entry.num_bytes):>9}  {used}  {title}  {state}".rstrip())
    if text and not found:
        print(f"No entry's name holds {text!r}.")
    total = sum(each.num_bytes for each in cache.entries())
    print(f"{cache.folder} holds {format_size(total)}, of at most {format_size(cache.max_bytes)}.")
    return 0


def _title(entry: Listed) -> str:
    with suppress(ModelError, KeyError, TypeError):
        manifest = read_json(entry.path / PACKED)
        is_quantized = any(CODINGS[each["kind"]].quantized for each in manifest["formats"])
        as_published = "quantized" if is_quantized else manifest["dtype"]
        title = f"{manifest['model']} ({manifest['quantization'] or as_published})"
        return title if title.isprintable() else ascii(title)
    return "(unfinished)"
