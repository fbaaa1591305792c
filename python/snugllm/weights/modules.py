"""Describes a model's matrices as quantization configs refer to them: by module name and class."""

import re
from typing import Literal

from snugllm.graph.model import Model
from snugllm.graph.weights import Role, WeightSpec
from snugllm.record import record
from snugllm.weights.sources.checkpoint import published_name
from snugllm.weights.storage import module_name

# transformers 5 names modules differently in memory than in the files that it writes, and a
# config may use either. These lead from the published name to what it may have been called.
_OTHER_LAYOUTS = (
    (r"^", "model."),
    (r"^model\.", "model.language_model."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.", ""),
    (r"^(\w+)\.vision_model\.", r"model.\1."),
    (r"^(\w+)\.vision_model\.", r"\1."),
)


@record
class Module:
    names: tuple[str, ...]
    """The published name, then its names in the model's other layouts."""
    role: Role
    kind: Literal["Linear", "Embedding", "other"]

    def within(self, entry: str) -> bool:
        """Whether `entry` is this module, a parent of it, or a dotted part of its name."""
        pattern = re.escape(f".{entry.strip('.')}.").replace(r"\*", ".*")
        return any(re.search(pattern, f".{name}.") for name in self.names)


def multiplied_weights(model: Model) -> set[str]:
    """The names of the matrices that some matrix product reads."""
    return {spec.name for program in model.programs for op in program.ops for spec in op.matrices}


def is_projection(spec: WeightSpec, multiplied: set[str]) -> bool:
    """Whether this is an ordinary linear layer: no convolution, table, router or bare parameter."""
    plain = len(spec.stored_shape) == 2 and spec.tensor.endswith(".weight") and not spec.transposed
    return plain and spec.name in multiplied and spec.role not in ("embedding", "router")


def describe_modules(model: Model) -> dict[str, Module]:
    """Every matrix, by `WeightSpec.name`."""
    multiplied = multiplied_weights(model)
    modules = {}
    for name, spec in model.weights.items():
        if spec.role == "embedding":
            modules[name] = Module(_names(spec, model), spec.role, "Embedding")
        elif is_projection(spec, multiplied):
            modules[name] = Module(_names(spec, model), spec.role, "Linear")
        elif spec.role != "vector":
            modules[name] = Module(_names(spec, model), spec.role, "other")
    return modules


def _names(spec: WeightSpec, model: Model) -> tuple[str, ...]:
    name = module_name(spec)
    guesses = [re.sub(pattern, new, name) for pattern, new in _OTHER_LAYOUTS if model.renames]
    real = [
        each for each in guesses if published_name(f"{each}.weight", model.renames) == spec.tensor
    ]
    return tuple(dict.fromkeys([name, *real]))
