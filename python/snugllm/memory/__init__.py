"""Plans memory from a model's traced programs, before any weight is read."""

from snugllm.memory.memory_plan import MemoryPlan
from snugllm.memory.planner import make_plan, plan

__all__ = ["MemoryPlan", "make_plan", "plan"]
