"""Makes an executor, and streams a model's weights into it."""

import os
from collections.abc import Iterable

from snugllm._native import Executor, instruction_sets
from snugllm.backends.interface import BackendSettings
from snugllm.errors import ConfigError
from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightReader, WeightSpec


def instruction_set() -> str:
    """The best that this CPU has, unless `SNUGLLM_CPU_ISA` names another."""
    available = instruction_sets()
    name = os.environ.get("SNUGLLM_CPU_ISA") or available[0]
    if name not in available:
        raise ConfigError(
            f"SNUGLLM_CPU_ISA is {name!r}, which this CPU cannot run. "
            f"Unset it, or choose from {', '.join(available)}."
        )
    return name


def create_executor(model: Model, settings: BackendSettings, reader: WeightReader) -> Executor:
    matrices = [spec for spec in model.weights.values() if spec.role != "vector"]
    try:
        executor = Executor(
            model.kv_groups,
            settings.num_blocks,
            kv_type=settings.kv_type,
            block_size=settings.block_size,
            matrix_bytes=sum(weight_bytes(spec, reader.formats[spec.name]) for spec in matrices),
            instruction_set=instruction_set(),
            num_threads=settings.num_threads,
            cores=settings.cores or (),
            spin=settings.spin,
        )
        executor.reserve_states(settings.state_slots, model.state_floats)
        return executor
    except MemoryError as error:
        raise ConfigError(
            f"Cannot start: {error}. Raise the process's limits (ulimit -v and -u), or lower "
            "kv_cache_memory_bytes or the thread count."
        ) from None
    except ValueError as error:
        raise ConfigError(str(error)) from None


def load_weights(
    executor: Executor, specs: Iterable[WeightSpec], reader: WeightReader
) -> dict[str, int]:
    """Returns each weight's number among the executor's matrices, or among its vectors."""
    ids = {}
    for spec in specs:
        if spec.role == "vector":
            ids[spec.name] = executor.add_vector(reader.vector(spec))
            continue
        form = reader.formats[spec.name]
        order = reader.column_order(spec) if form.reordered else None
        ids[spec.name] = matrix = executor.add_matrix(form, spec.shape, order)
        for slab in reader.slabs(spec):
            executor.write_rows(matrix, slab)
    return ids
