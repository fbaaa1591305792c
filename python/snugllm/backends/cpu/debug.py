"""`SNUGLLM_DEBUG_OPS=1` runs programs op by op: it finds the first NaN, and times each op."""

import logging
import os
from collections import Counter
from collections.abc import Callable

import numpy as np

from snugllm.arrays import Floats
from snugllm.errors import EngineError
from snugllm.graph.program import Program

logger = logging.getLogger(__name__)


def debugging() -> bool:
    return os.environ.get("SNUGLLM_DEBUG_OPS", "0") not in ("", "0")


class OpLog:
    def __init__(self) -> None:
        self.nanoseconds: Counter[str] = Counter()

    def observer(self, program: Program) -> Callable[[int, float, Floats], None]:
        def observe(index: int, seconds: float, result: Floats) -> None:
            op = program.ops[index]
            name = f"{type(op).__name__} {'/'.join(str(each.width) for each in op.values())}"
            self.nanoseconds[f"{name} at {op.source}"] += round(seconds * 1e9)
            if not np.isfinite(result).all():
                raise EngineError(
                    f"op {index}, {name} at {op.source}, gave a value that is not finite"
                )

        return observe

    def report(self) -> None:
        total = self.nanoseconds.total()
        for name, spent in self.nanoseconds.most_common():
            logger.info("%10.1f ms %5.1f%%  %s", spent / 1e6, 100 * spent / total, name)
        self.nanoseconds.clear()
