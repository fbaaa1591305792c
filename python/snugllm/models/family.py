"""What each family's module provides."""

from collections.abc import Callable

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.weights import FloatType
from snugllm.layers.scope import Scope
from snugllm.record import record


@record
class Variant:
    """One member of a family, as the user asked for it."""

    config: Section
    dtype: FloatType
    modalities: frozenset[str]
    predicts_ahead: bool = False


Family = Callable[[Scope, Variant], Model]
