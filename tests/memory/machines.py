"""Made-up machines: as a fake /proc and /sys for the probe, and ready-made for the planner."""

from snugllm.config import EngineArgs
from snugllm.memory import make_plan
from snugllm.memory.probe.machine import Machine

MIB, GIB = 1 << 20, 1 << 30


def write_root(root, files, *, ram=512 * GIB, free=500 * GIB, cpus="0-63"):
    files = {
        "proc/meminfo": f"MemTotal: {ram >> 10} kB\nMemFree: 1 kB\nMemAvailable: {free >> 10} kB",
        "proc/self/status": f"Name:\tpython\nCpus_allowed_list:\t{cpus}",
        "sys/devices/system/cpu/online": "0-63",
        **files,
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def machine(available=256 * GIB, total=256 * GIB, nodes=(range(8),), quota=None):
    cores = tuple(map(tuple, nodes))
    return Machine(total, available, False, frozenset(sum(cores, ())), cores, quota)


def plan_on(host, model, *, serving=False, starting=True, **arguments):
    args = EngineArgs.create(model=str(model), **{"device": "cpu", **arguments})
    return make_plan(args, serving=serving, starting=starting, machine=host)


def plan_for(model, **arguments):
    """As `snugllm.plan` does, on a machine with memory to spare."""
    return plan_on(machine(), model, starting=False, **arguments)
