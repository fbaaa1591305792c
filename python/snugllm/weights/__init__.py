"""Where a model's weights come from, and in which formats they reach a backend."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from snugllm.config import EngineArgs, ModelConfig
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightFormat, WeightReader
from snugllm.weights.loading import open_checkpoint
from snugllm.weights.reader import STAGING_BYTES
from snugllm.weights.recipe import Recipe
from snugllm.weights.sharded.manifest import find_manifest
from snugllm.weights.sharded.reader import open_sharded_state, saved_formats
from snugllm.weights.sources.dummy import DummyReader

__all__ = ["STAGING_BYTES", "WeightSource", "choose_formats", "column_alignment", "open_weights"]


class WeightSource(WeightReader, Protocol):
    @property
    def bytes_read(self) -> int:
        """From disk so far, headers included."""


def choose_formats(model: Model, config: ModelConfig, args: EngineArgs) -> dict[str, WeightFormat]:
    """The format of every matrix, by `WeightSpec.name`. Reads no weights."""
    if manifest := find_manifest(config, args):
        return saved_formats(model, manifest.entries_for(model, config.name))
    recipe = Recipe.of(config, args)
    return recipe.formats(model, recipe.storages(model))


def column_alignment(config: ModelConfig, args: EngineArgs) -> int | None:
    """Where ranks may cut a matrix between inputs: see `Shard.column_alignment`."""
    if manifest := find_manifest(config, args):
        return manifest.column_alignment
    return Recipe.of(config, args).column_alignment


def open_weights(
    model: Model, config: ModelConfig, args: EngineArgs, num_threads: int
) -> AbstractContextManager[WeightSource]:
    """Entering downloads what is needed, and accounts for every tensor before any is read."""
    if args.load_format == "dummy":
        return nullcontext(DummyReader(model, choose_formats(model, config, args)))
    if manifest := find_manifest(config, args):
        return open_sharded_state(model, config, manifest)
    return open_checkpoint(model, config, args, num_threads)
