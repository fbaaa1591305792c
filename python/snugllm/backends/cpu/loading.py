"""Makes an executor, and streams a model's weights into it."""

import os
from collections.abc import Iterable

from snugllm._native import Executor, StoreError, instruction_sets
from snugllm.backends.interface import BackendSettings
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.extents import Paging
from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import Model
from snugllm.graph.weights import Stored, WeightReader, WeightSpec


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
    matrices = [] if reader.stored else [s for s in model.weights.values() if s.role != "vector"]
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
    executor: Executor,
    specs: Iterable[WeightSpec],
    reader: WeightReader,
    paging: Paging | None = None,
) -> dict[str, int]:
    """Returns each weight's number among the executor's matrices, or among its vectors."""
    ids, places = {}, _attach(executor, reader.stored, paging) if reader.stored else {}
    for spec in specs:
        if spec.role == "vector":
            ids[spec.name] = executor.add_vector(reader.vector(spec))
            continue
        form, place = reader.formats[spec.name], places.get(spec.name)
        order = reader.column_order(spec) if form.reordered else None
        ids[spec.name] = matrix = executor.add_matrix(form, spec.shape, order, place)
        for slab in () if place else reader.slabs(spec):
            executor.write_rows(matrix, slab)
    return ids


def explain_damage(stored: Stored, error: StoreError) -> ModelError:
    stored.on_damage()
    return ModelError(f"{str(error).replace('cannot', 'Cannot', 1)}. {stored.cure}")


def _attach(
    executor: Executor, stored: Stored, paging: Paging | None
) -> dict[str, tuple[int, int]]:
    """Opens the extents that the model uses. Gives each matrix's place among those."""
    used = sorted({extent for extent, _ in stored.places.values()})
    paged = {stored.places[name][0] for name in paging.groups} if paging else set()
    extents = [(stored.extents[each], each in paged) for each in used]
    own_bytes = paging.pool_bytes - paging.spare_bytes if paging else 0
    stay_shared = os.environ.get("SNUGLLM_SHARE_WEIGHTS") == "1"
    try:
        executor.attach(stored.paths, extents, own_bytes, stay_shared)
        if paging and paging.borrows:
            executor.lend_idle_memory(paging.arena_bytes, paging.spare_bytes)
    except StoreError as error:
        raise explain_damage(stored, error) from None
    except MemoryError as error:
        raise ConfigError(f"Cannot start: {error}. Raise the process's limits (ulimit).") from None
    numbers = {extent: number for number, extent in enumerate(used)}
    return {name: (numbers[extent], start) for name, (extent, start) in stored.places.items()}
