"""GGUF files as a source: each tensor is presented as the checkpoint had it."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import field, replace
from typing import cast

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.gguf.header import TensorEntry
from snugllm.config.gguf.model import GgufModel
from snugllm.config.section import Section
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import Model
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec
from snugllm.record import record
from snugllm.weights.accounting import NO_HEAD
from snugllm.weights.gguf.blocks import LAYOUTS, Blocks
from snugllm.weights.gguf.names import Names, Place
from snugllm.weights.gguf.widened import WIDENED
from snugllm.weights.precision import METHODS, load_time_formats
from snugllm.weights.quantizer import Quantizer
from snugllm.weights.reader import CheckpointReader
from snugllm.weights.sources import Reader, Source
from snugllm.weights.storage import Storage, whole_shape
from snugllm.weights.tensor_file import NUMPY_TYPES, RawFile, StoredTensor

logger = logging.getLogger(__name__)

_FLOATS: dict[str, FloatType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CURE = "Convert the model again, or check that hf_config_path and hf_overrides describe it."


class GgufSource(Source):
    def __init__(self, config: ModelConfig, gguf: GgufModel, args: EngineArgs) -> None:
        self._config, self._gguf, self._args = config, gguf, args
        self._names = Names(gguf.architecture, Section(config.text), gguf.tensors)
        self._method = None if args.quantization == "gguf" else args.quantization
        if self._method and (gguf.is_quantized or self._method not in METHODS):
            raise ConfigError(
                f"quantization={self._method!r} contradicts {config.name}, which is "
                f"{'already quantized' if gguf.is_quantized else 'a GGUF file'}. Leave "
                "quantization unset, or choose the file that has the size you want."
            )
        self.quantization = "gguf" if gguf.is_quantized else self._method
        entries = [entry for _, entry in gguf.tensors.values()]
        sizes = [entry.type.num_weights for entry in entries]
        sizes += [METHODS[self._method].group_size or 1] if self._method else []
        values, keys = (config.text.get(f"linear_num_{each}_heads") for each in ("value", "key"))
        # Only a whole matrix can be reordered.
        self.column_alignment = None if gguf.is_quantized and values != keys else math.lcm(*sizes)

    def formats(self, model: Model) -> dict[str, WeightFormat]:
        places = self._places(model)
        formats = {
            name: self._format(spec, self._entry(places[name]))
            for name, spec in model.weights.items()
            if spec.role != "vector"
        }
        return formats | load_time_formats(model, self._method) if self._method else formats

    def open(self, model: Model, num_threads: int, stack: ExitStack) -> Reader:
        places, formats, gguf = self._places(model), self.formats(model), self._gguf
        paths = gguf.first.files.fetch(gguf.file_sizes)
        files = {
            name: stack.enter_context(closing(RawFile(path)))
            for name, path in zip(gguf.file_sizes, paths, strict=True)
        }
        for name, file in files.items():
            if file.status().st_size != gguf.file_sizes[name]:
                raise ModelError(f"{file.path} has changed since it was planned. Start again.")
        tensors, storages, orders = {}, {}, {}
        for name, spec in model.weights.items():
            file_name, entry = gguf.tensors[places[name].name]
            view = self._view(spec, places[name], entry, files[file_name])
            tensors[name] = {"values" if entry.type.name in _FLOATS else "blocks": view}
            if entry.type.name not in _FLOATS:
                layout = (LAYOUTS | WIDENED)[entry.type.name]
                storages[name] = Blocks(formats[name], entry.type, layout.take_apart)
                if (order := self._names.column_order(spec)) is not None:
                    orders[name] = np.argsort(order).astype(np.int32)
        self._report_widening(model, storages)
        quantizer = Quantizer(model, self._method, num_threads) if self._method else None
        reader = _Reader(formats, tensors, storages, quantizer)
        reader.orders = orders
        return reader

    def _entry(self, place: Place) -> TensorEntry:
        return self._gguf.tensors[place.name][1]

    def _format(self, spec: WeightSpec, entry: TensorEntry) -> WeightFormat:
        if kind := _FLOATS.get(entry.type.name):
            return WeightFormat(kind if self._args.dtype == "auto" else self._config.dtype)
        form = (LAYOUTS.get(entry.type.name) or WIDENED[entry.type.name]).form
        return replace(form, reordered=self._names.column_order(spec) is not None)

    def _places(self, model: Model) -> dict[str, Place]:
        """Accounts for every tensor."""
        gguf, title = self._gguf, self._gguf.first.title
        places = {name: self._names.place(spec) for name, spec in model.weights.items()}
        for name, place in places.items():
            if place.name not in gguf.tensors:
                cure = NO_HEAD if model.weights[name].tensor.startswith("mtp.") else _CURE
                raise ModelError(f"{title} lacks the tensor {place.name}. {cure}")
            _check_shape(model.weights[name], place, self._entry(place), title)
        used = {place.name for place in places.values()}
        num_layers = Section(self._config.text).count("num_hidden_layers")
        for name in gguf.tensors.keys() - used:
            if not _is_spare(name, num_layers, gguf):
                raise ModelError(f"{title} has the unexpected tensor {name[:100]!r}. {_CURE}")
        return places

    def _view(self, spec: WeightSpec, place: Place, entry: TensorEntry, file: RawFile) -> "_View":
        num_rows, is_float = spec.stored_shape[0], entry.type.name in _FLOATS
        num_weights = math.prod(spec.stored_shape[1:])
        row_bytes = num_weights // entry.type.num_weights * entry.type.num_bytes
        offset = entry.offset + (place.expert or 0) * (entry.num_bytes // entry.shape[0])
        return _View(
            file,
            entry.name,
            entry.type.name if is_float else "U8",
            (num_rows, num_weights if is_float else row_bytes),
            offset + place.first_row * row_bytes,
            self._names.row_order(spec, place.name),
            self._names.column_order(spec) if is_float else None,
        )

    def _report_widening(self, model: Model, storages: Mapping[str, Storage]) -> None:
        blocks = {n: cast(Blocks, each) for n, each in storages.items()}
        wide = {name: each for name, each in blocks.items() if each.type.name in WIDENED}
        if wide:
            specs = [(model.weights[name], each) for name, each in wide.items()]
            stored = sum(
                math.prod(s.shape) // b.type.num_weights * b.type.num_bytes for s, b in specs
            )
            logger.info(
                "The %s weights are widened for the kernels, from %s to %s, and keep their values.",
                ", ".join(sorted({each.type.name for each in wide.values()})),
                format_size(stored),
                format_size(sum(weight_bytes(spec, each.form) for spec, each in specs)),
            )


def _check_shape(spec: WeightSpec, place: Place, entry: TensorEntry, title: str) -> None:
    shape = entry.shape if place.expert is None else entry.shape[1:]
    found, wanted = ([n for n in each if n > 1] for each in (shape, spec.stored_shape))
    if place.is_fused and shape and place.first_row + spec.stored_shape[0] <= shape[0]:
        found[:1] = wanted[:1]
    in_stack = place.expert is None or place.expert < entry.shape[0]
    is_flat = spec.role == "vector" or whole_shape(spec)[1] != entry.shape[-1]
    if found != wanted or not in_stack or (is_flat and entry.type.name not in _FLOATS):
        raise ModelError(
            f"The tensor {entry.name} in {title} is {entry.type.name} {list(entry.shape)}, which "
            f"does not hold {spec.tensor} of {list(spec.stored_shape)}. {_CURE}"
        )


def _is_spare(name: str, num_layers: int, gguf: GgufModel) -> bool:
    """Settings, further-token layers, keys of layers that share a cache, and rank 0's biases."""
    if re.fullmatch(r"rope_(freqs|factors_long|factors_short)\.weight", name):
        return True
    if not (match := re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)):
        return False
    shared = gguf.values.get(f"{gguf.architecture}.attention.shared_kv_layers", 0)
    predicts = f"{gguf.architecture}.nextn_predict_layers" in gguf.values
    layer, part = int(match[1]), match[2]
    if layer >= num_layers:
        return predicts
    if isinstance(shared, int) and layer >= num_layers - shared and re.match("attn_[kv]", part):
        return True
    return bool(re.fullmatch(r"(attn_output|ffn_down(_exps)?)\.bias", part))


@record
class _View(StoredTensor):
    """Puts back the rows and columns that the converter moved."""

    row_order: Array | None = field(compare=False)
    column_order: Array | None = field(compare=False)

    def read_all(self) -> Array:
        return self.read(range(self.shape[0]))

    def read(self, rows: range, columns: range | None = None, into: Array | None = None) -> Array:
        columns = range(self.shape[1]) if columns is None else columns
        if self.column_order is not None:
            whole = replace(self, column_order=None).read(rows, None, into)
            return whole.take(self.column_order[columns.start : columns.stop], axis=1)
        if self.row_order is None:
            return super().read(rows, columns, into)
        wanted = self.row_order[rows.start : rows.stop]
        by_place = np.argsort(wanted)
        values = np.empty((len(rows), len(columns)), NUMPY_TYPES[self.dtype])
        for run in np.split(by_place, np.flatnonzero(np.diff(wanted[by_place]) > 1) + 1):
            values[run] = super().read(range(wanted[run[0]], wanted[run[-1]] + 1), columns, into)
        return values


class _Reader(CheckpointReader):
    orders: Mapping[str, Ints]

    def vector(self, spec: WeightSpec) -> Floats:
        """The converter has added any offset already, and has made a rate of its logarithm."""
        values = super().vector(replace(spec, offset=0.0))
        return np.log(-values) if spec.tensor.endswith(".A_log") else values

    def column_order(self, spec: WeightSpec) -> Ints | None:
        return self.orders.get(spec.name)
