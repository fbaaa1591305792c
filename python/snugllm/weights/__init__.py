"""Where a model's weights come from, and in which formats they reach a backend."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from snugllm.config import EngineArgs, ModelConfig
from snugllm.graph.model import Model
from snugllm.progress import progress_bar
from snugllm.weights.sharded.manifest import find_manifest
from snugllm.weights.sharded.reader import ShardedSource
from snugllm.weights.sources import Reader, Source
from snugllm.weights.sources.dummy import DummySource
from snugllm.weights.sources.safetensors import SafetensorsSource

_QUIET_SECONDS = 1.5


def find_source(config: ModelConfig, args: EngineArgs) -> Source:
    """The one place that tells the kinds apart. Reads no weights."""
    source: Source
    if config.gguf:
        from snugllm.weights.gguf.source import GgufSource

        source = GgufSource(config, config.gguf, args)
    elif manifest := find_manifest(config, args):
        source = ShardedSource(config, manifest)
    else:
        source = SafetensorsSource(config, args)
    return DummySource(source) if args.load_format == "dummy" else source


@contextmanager
def open_weights(
    model: Model, config: ModelConfig, args: EngineArgs, num_threads: int
) -> Iterator[Reader]:
    """Opens the model's source. Loading that proves slow shows a bar on a terminal."""
    with ExitStack() as stack:
        reader = find_source(config, args).open(model, num_threads, stack)
        stack.enter_context(closing(reader))
        # Several ranks' bars would overwrite each other.
        if args.tensor_parallel_size == 1 and sys.stderr is not None and sys.stderr.isatty():
            total = len(reader.formats)
            bar = progress_bar("Loading weights", total, delay=_QUIET_SECONDS, leave=False)
            reader.on_matrix = stack.enter_context(bar).update
        yield reader
