"""A head for multi-token prediction: from a token and the hidden row before it, the next token.

That row waits in the recurrent state, and the head's keys in the KV cache. So both are cached,
forked and taken back with the decoder's own.
"""

from snugllm.graph.ops import JoinColumns
from snugllm.graph.recurrent import CausalConv, State
from snugllm.graph.values import Value
from snugllm.layers.gated_attention import GatedAttention
from snugllm.layers.layer import Layer, Stream
from snugllm.layers.linear import linear
from snugllm.layers.scope import Scope
from snugllm.record import record


@record
class PredictionHead:
    layer: Layer
    name: str = "mtp"

    def remember(self, root: Scope, stream: Stream, embedded: Value, hidden: Value) -> None:
        """In the decoder: stores what the head will need of each row."""
        at, mixer, norms = root / self.name, self.layer.mixer, self.layer.norms
        assert isinstance(mixer, GatedAttention)
        before = _row_before(at, hidden, stream.claim_state(at, hidden.width))
        x = norms.norm(at / "layers" / 0 / norms.mixer, self._joined(at, embedded, before))
        mixer.remember(at / "layers" / 0, x, stream)

    def predict(self, root: Scope, stream: Stream) -> Value:
        """In a program of its own, with one row for each sequence. `stream` holds the embedding.

        A row must write another slot of state than it reads, since it does both twice.
        """
        at, embedded = root / self.name, stream.residual
        state = stream.claim_state(at, embedded.width)
        stream.residual = self._joined(at, embedded, _row_before(at, embedded, state))
        self.layer(at / "layers" / 0, stream, False)
        hidden = stream.normalised(at / "norm", self.layer.norms.norm)
        _row_before(at, hidden, state)
        return hidden

    def _joined(self, at: Scope, embedded: Value, hidden: Value) -> Value:
        norm = self.layer.norms.norm
        parts = (
            norm(at / "pre_fc_norm_embedding", embedded),
            norm(at / "pre_fc_norm_hidden", hidden),
        )
        return linear(at / "fc", at.ops.emit(JoinColumns(parts)), hidden.width, bias=False)


def _row_before(at: Scope, x: Value, state: State) -> Value:
    return at.ops.emit(CausalConv(x, state, None, None, 2))
