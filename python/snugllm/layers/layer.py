"""A decoder's layer: a mixer, in which rows look at each other, then an ffn, in which none does."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from snugllm.graph.model import OUTPUTS, TOKENS, KVGroup, Rotary, Shard
from snugllm.graph.ops import Add, TakeRows
from snugllm.graph.recurrent import STATE_ALIGNMENT, State
from snugllm.graph.values import Value
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.record import record


@dataclass
class Stream:
    """What passes from layer to layer while a decoder is traced."""

    residual: Value
    branch_scale: float
    caches: Sequence[KVGroup]
    """The distinct caches that the mixers declare. Each makes one group."""
    branch: Value | None = None
    """The latest branch's output. The next norm adds it to `residual`, in the same op."""
    rotaries: dict[Rotary, str] = field(default_factory=dict)
    """The input that carries each table."""
    claimed: Counter[KVGroup] = field(default_factory=Counter)
    state_floats: int = 0
    kept: Sequence[Value] = ()
    """In a decoder with a side table: each token's embedding, and its row of that table."""

    def normalised(self, at: Scope, norm: Norm) -> Value:
        if not self.branch:
            return norm(at, self.residual)
        self.residual, x = norm.of_sum(at, self.residual, self.branch, self.branch_scale)
        self.branch = None
        return x

    def settled(self, at: Scope) -> Value:
        """The residual, with the latest branch added."""
        if self.branch:
            self.residual = at.ops.emit(Add(self.residual, self.branch, self.branch_scale))
            self.branch = None
        return self.residual

    def claim(self, cache: KVGroup) -> tuple[int, int]:
        """The group of a mixer's cache, and the next layer of it."""
        self.claimed[cache] += 1
        return self.caches.index(cache), self.claimed[cache] - 1

    def claim_state(self, at: Scope, num_floats: int) -> State:
        """The next part of each slot of recurrent state."""
        offset = self.state_floats
        self.state_floats += num_floats + -num_floats % STATE_ALIGNMENT
        reads, writes = (at.ops.indices(f"state_{name}", TOKENS) for name in ("reads", "writes"))
        return State(reads, writes, offset)

    def table(self, at: Scope, rotary: Rotary) -> Value:
        name = self.rotaries.setdefault(rotary, f"rotary.{len(self.rotaries)}")
        return at.ops.floats(name, TOKENS, 2 * len(rotary.inverse_frequencies))


class Mixer(Protocol):
    def cache(self, shard: Shard) -> KVGroup | None:
        """What one layer keeps of each token. Layers with equal caches share a block table."""

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        """The part that needs every row."""

    def join(self, at: Scope, mixed: Value, hidden_size: int) -> Value:
        """The rest, which takes each row alone and gives every rank the whole result."""


@record
class Norms:
    """A layer's kind of norm, and the names of those before its mixer and before its ffn."""

    norm: Norm
    mixer: str = "input_layernorm"
    ffn: str = "post_attention_layernorm"
    after_mixer: str | None = None
    """Where a branch's output is normalised too, before it is added."""
    after_ffn: str | None = None

    def after(self, at: Scope, name: str | None, x: Value) -> Value:
        return self.norm(at / name, x) if name else x


@record
class Layer:
    mixer: Mixer
    ffn: Callable[[Scope, Value], Value]
    norms: Norms

    def mixers(self) -> dict[str, Mixer]:
        """In order, by the name of the norm before each."""
        return {self.norms.mixer: self.mixer}

    def __call__(self, at: Scope, stream: Stream, is_last: bool) -> None:
        ops, norms, mixers = at.ops, self.norms, self.mixers()
        for count, (name, mixer) in enumerate(mixers.items(), 1):
            x = mixer.mix(at, stream.normalised(at / name, norms.norm), stream)
            if is_last and count == len(mixers):
                # From here on no row looks at another, so only those with an output go on.
                rows = ops.indices("output_rows", OUTPUTS)
                x, stream.residual = (ops.emit(TakeRows(v, rows)) for v in (x, stream.residual))
            x = mixer.join(at, x, stream.residual.width)
            stream.branch = norms.after(at, norms.after_mixer, x)
        x = self.ffn(at, stream.normalised(at / norms.ffn, norms.norm))
        stream.branch = norms.after(at, norms.after_ffn, x)
