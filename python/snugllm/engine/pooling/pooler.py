"""Runs inputs end to end in one batch, and makes each one's vectors from its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from snugllm._native import rotary_table
from snugllm.arrays import Array, Floats
from snugllm.backends.interface import Backend
from snugllm.config import ModelConfig
from snugllm.config.pooling import Dense, Pooling
from snugllm.engine.pooling.request import Input
from snugllm.errors import ModelError
from snugllm.graph.adapters import SLOTS
from snugllm.graph.model import Model
from snugllm.graph.whole import ANSWERS, BODY, HEAD, SEGMENTS
from snugllm.weights.floats import widen
from snugllm.weights.storage import FLOAT_TYPES
from snugllm.weights.tensor_file import TensorFile


def _softmax(x: Floats) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _weighted_mean(rows: Floats, first: int) -> Array:
    weights = np.arange(first + 1, first + len(rows) + 1, dtype=np.float32)
    return np.asarray(np.einsum("t,th->h", weights, rows) / weights.sum())


_FUNCTIONS: dict[str, Callable[[Floats], Array]] = {
    "Identity": lambda x: x,
    "Normalize": lambda x: x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-12),
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softmax": _softmax,
    "Tanh": np.tanh,
}
# Each takes the rows that count, and the position of the first.
_MODES: dict[str, Callable[[Floats, int], Array]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
}


class Pooler:
    """No sum spans two inputs, so a result does not depend on what it was packed with."""

    def __init__(self, config: ModelConfig, pooling: Pooling, model: Model, dummy: bool) -> None:
        self._pooling, self._model = pooling, model
        width = model.hidden_size * len(pooling.modes)
        if pooling.task == "classify" and width != model.hidden_size:
            raise ModelError("A classifier takes one pooling mode. Mend modules.json.")
        self._dense = []
        for layer in pooling.dense:
            if layer.shape[1] != width:
                raise ModelError(
                    f"{layer.file} of {config.name} takes {layer.shape[1]} numbers, but is given "
                    f"{width}. Check modules.json and pooler_config."
                )
            self._dense.append(_load_dense(config, layer, dummy))
            width = layer.shape[0]

    def run(self, backend: Backend, inputs: Sequence[Input], slots: Sequence[int]) -> list[Floats]:
        """`slots` has the adapter of each input."""
        lengths = [len(each.token_ids) for each in inputs]
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(lengths)
        seconds = [each.second_text or len(each.token_ids) for each in inputs]
        kept = [self._kept_rows(each) for each in inputs]
        arrays: dict[str, Array] = {
            "token_ids": np.concatenate([each.token_ids for each in inputs]),
            "token_types": (positions >= np.repeat(seconds, lengths)).astype(np.int32),
            "positions": positions,
            "output_rows": np.concatenate(
                [
                    np.arange(start + rows.start, start + rows.stop, dtype=np.int32)
                    for start, rows in zip(starts.tolist(), kept, strict=False)
                ]
            ),
            SEGMENTS: starts,
            SLOTS: np.repeat(np.array(slots, np.int32), lengths),
        }
        if self._pooling.pad_id is not None:
            arrays["positions"] = _past_padding(arrays["token_ids"], starts, self._pooling.pad_id)
        arrays |= {name: rotary_table(it, positions) for name, it in self._model.rotaries.items()}
        hidden = backend.encode(BODY, {name: arrays[name] for name in self._model.decoder.inputs})
        assert hidden is not None
        with np.errstate(all="ignore"):
            pooled = list(map(self._pool, inputs, _split(hidden, [len(each) for each in kept])))
            if HEAD in self._model.encoders:
                logits = backend.encode(HEAD, {"hidden": np.concatenate(pooled)})
                assert logits is not None
                pooled = _split(logits, [len(each) for each in pooled])
            elif ids := inputs[0].wanted.answers:
                rows = backend.encode(ANSWERS, {"token_ids": np.array(ids, np.int32)})
                assert rows is not None
                rows = rows[1:] - rows[:1] if len(ids) > len(self._pooling.labels) else rows
                pooled = [np.einsum("th,oh->to", each, rows) for each in pooled]
            return list(map(self._finish, inputs, pooled))

    def _kept_rows(self, given: Input) -> range:
        rows, modes = range(len(given.token_ids)), self._pooling.modes
        if given.wanted.per_token:
            return rows
        rows = rows[given.first_pooled :]
        return rows[:1] if modes == ("cls",) else rows[-1:] if modes == ("lasttoken",) else rows

    def _pool(self, given: Input, rows: Floats) -> Floats:
        if given.wanted.per_token:
            return rows
        x = np.concatenate([_MODES[mode](rows, given.first_pooled) for mode in self._pooling.modes])
        for (weight, bias), layer in zip(self._dense, self._pooling.dense, strict=True):
            x = _FUNCTIONS[layer.activation](np.einsum("oi,i->o", weight, x) + bias)
        return x[None]

    def _finish(self, given: Input, rows: Floats) -> Floats:
        wanted = given.wanted
        rows = rows[:, : wanted.width]
        rows = _FUNCTIONS[self._pooling.activation](rows) if wanted.use_activation else rows
        # A copy, so that no result keeps the batch alive.
        return np.array(rows if wanted.per_token else rows[0], np.float32)


def _past_padding(token_ids: Array, starts: Array, pad_id: int) -> Array:
    """RoBERTa's positions. A text may spell the padding token, which is then not counted."""
    counts = np.concatenate(([0], np.cumsum(token_ids != pad_id)))
    within = counts[1:] - counts[starts[:-1]].repeat(np.diff(starts))
    return np.asarray(pad_id + within * (token_ids != pad_id), np.int32)


def _split(rows: Floats, counts: list[int]) -> list[Floats]:
    return np.split(rows, np.cumsum(counts[:-1], dtype=np.intp))


def _load_dense(config: ModelConfig, layer: Dense, dummy: bool) -> tuple[Floats, Floats]:
    zeros = np.zeros(layer.shape[0], np.float32)
    if dummy:
        return np.eye(*layer.shape, dtype=np.float32), zeros
    expected: dict[str, tuple[int, ...]] = {"linear.weight": layer.shape}
    if layer.has_bias:
        expected["linear.bias"] = zeros.shape
    with closing(TensorFile(config.files.fetch([layer.file])[0])) as file:
        found = {name: it.shape for name, it in file.tensors.items() if it.dtype in FLOAT_TYPES}
        if found != expected:
            raise ModelError(
                f"{file.path} does not hold the tensors that its config.json describes: "
                f"{expected}. Fetch both again."
            )
        values = {name: widen(file.tensors[name].read_all()) for name in expected}
    return values["linear.weight"], values.get("linear.bias", zeros)
