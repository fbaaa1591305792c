"""Where a model's weights come from, and in which formats they reach a backend."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.sharded import MANIFEST, PACKED
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.model import Model
from snugllm.progress import progress_bar
from snugllm.weights.packed import manifest as packed
from snugllm.weights.packed.reader import PackedSource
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
    elif config.is_saved:
        source = _saved_source(config, args)
    elif args.load_format == "sharded_state":
        raise ConfigError(
            f"{config.name} is not sharded state: it has no {PACKED}. Write some with `snugllm "
            "shard` (shards written by vLLM cannot be read), or leave load_format unset."
        )
    else:
        source = SafetensorsSource(config, args)
    return DummySource(source) if args.load_format == "dummy" else source


def _saved_source(config: ModelConfig, args: EngineArgs) -> Source:
    """Refuses arguments that contradict the folder."""
    from snugllm.weights.sharded import manifest as sharded
    from snugllm.weights.sharded.reader import ShardedSource

    path = config.files.first(PACKED, MANIFEST)
    if path is None:
        raise ModelError(
            f"{config.name} is a packed model, but its {PACKED} is missing. {packed.CURE}"
        )
    source: Source
    manifest: packed.Manifest | sharded.Manifest
    if path.name == PACKED:
        manifest = packed.read_manifest(path)
        source = PackedSource(config, manifest)
    else:
        manifest = sharded.read_manifest(path)
        source = ShardedSource(config, manifest)
    is_dealt = source.expert_parallel
    for name, asked, saved in (
        ("tensor_parallel_size", args.tensor_parallel_size, len(manifest.ranks)),
        ("quantization", args.quantization or manifest.quantization, manifest.quantization),
        ("dtype", config.dtype, manifest.dtype),
        ("enable_expert_parallel", args.enable_expert_parallel or is_dealt, is_dealt),
    ):
        if asked != saved:
            raise ConfigError(
                f"{config.name} was saved with {name}={saved!r}, not {asked!r}. Set "
                f"{name}={saved!r}, or run `snugllm pack` on the original model."
            )
    return source


@contextmanager
def open_weights(
    model: Model,
    config: ModelConfig,
    args: EngineArgs,
    num_threads: int,
    title: str = "Loading weights",
) -> Iterator[Reader]:
    """Opens the model's source. Loading that proves slow shows a bar on a terminal."""
    with ExitStack() as stack:
        reader = find_source(config, args).open(model.as_traced, num_threads, stack)
        stack.enter_context(closing(reader))
        # Several ranks' bars would overwrite each other.
        if args.tensor_parallel_size == 1 and sys.stderr is not None and sys.stderr.isatty():
            total = len(reader.formats)
            bar = progress_bar(title, total, delay=_QUIET_SECONDS, leave=False)
            reader.on_matrix = stack.enter_context(bar).update
        yield reader
