"""Turns a traced program into the numbered form that the executor reads."""

import json
from collections.abc import Mapping

from snugllm.graph.placement import place, region
from snugllm.graph.program import Program
from snugllm.graph.values import Indices, Value
from snugllm.graph.weights import WeightSpec


class Lowered:
    """Row counts, buffers and inputs are numbered in order; weights as in `weight_ids`."""

    def __init__(self, program: Program, weight_ids: Mapping[str, int]) -> None:
        placement = place(program)
        buffers = [*placement.columns, *([program.output.buffer] if program.output else [])]
        measures = {each.rows.name: name for name, each in program.inputs.items()}
        rows = {name: number for number, name in enumerate(measures)}
        buffer_ids = {buffer: number for number, buffer in enumerate(buffers)}
        index_ids = {name: number for number, name in enumerate(program.index_inputs)}

        def numbered(item: object) -> object:
            if isinstance(item, Value):
                return buffer_ids[item.buffer], item.start, item.width
            if isinstance(item, WeightSpec):
                return weight_ids[item.name]
            if isinstance(item, Indices):
                return index_ids[item.name]
            return [numbered(each) for each in item] if isinstance(item, tuple) else item

        homes = {each: (rows[region(each.rows)], at) for each, at in placement.columns.items()}
        self.measuring_inputs = list(measures.values())
        """For each row count, an input whose length gives it."""
        self.row_names = list(rows)
        self.region_widths = [placement.region_widths.get(name, 0) for name in rows]
        self.buffers = [(rows[each.rows.name], each.width, homes.get(each)) for each in buffers]
        self.float_inputs = [buffer_ids[each.buffer] for each in program.float_inputs.values()]
        self.index_inputs = [
            (rows[each.rows.name], each.width) for each in program.index_inputs.values()
        ]
        self.ops = [
            {op.name: {name: numbered(item) for name, item in vars(op).items()}}
            for op in program.ops
        ]
        self.json = json.dumps(vars(self))
        """What the executor parses."""
