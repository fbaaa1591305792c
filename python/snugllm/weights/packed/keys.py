"""The names of the cache's entries. Whatever changes an entry's bytes changes its name."""

import json
import os
from collections.abc import Mapping

from snugllm import _native
from snugllm.config import EngineArgs, ModelConfig
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightFormat
from snugllm.weights.packed.manifest import VERSION


def model_key(
    model: Model,
    formats: Mapping[str, WeightFormat],
    config: ModelConfig,
    args: EngineArgs,
    backend: str,
) -> str:
    """All that is known before the source is opened. Another build may quantize in another way."""
    files, build = config.files, os.stat(_native.__file__)
    place = os.path.realpath(os.path.expanduser(files.name)) if files.is_local else files.name
    source = (place, args.revision, config.gguf and config.gguf.first.name)
    options = (args.load_format == "dummy", args.quantization, config.dtype, config.hf, backend)
    distinct = {form: index for index, form in enumerate(dict.fromkeys(formats.values()))}
    weights = (list(distinct), list(model.weights), [distinct[each] for each in formats.values()])
    return _digest(VERSION, _native.__version__, build.st_size, source, options, weights)[:24]


def entry_name(key: str, stamp: object) -> str:
    return f"{key}-{_digest(stamp)[:16]}"


def _digest(*parts: object) -> str:
    return _native.media_key(json.dumps(parts, default=repr).encode()).hex()
