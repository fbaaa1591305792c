"""Packs a random model of Qwen3-30B-A3B's shape at int4, whose routing follows a script.

    python benches/scripted_mixture.py TRACE.jsonl DIR

Random routers are not real ones. So token `t` is made to choose row `t` of a script, and to be
followed by `t + 1`. The first `STEPS` rows are uniform. The next repeat a real trace, whose lines
are `{"layers": [[expert, ...], ...]}`, with its layers in a cycle and its experts folded onto 128.
Neighbouring layers read different columns of the embedding, so no router foretells the next.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np

from snugllm.config import EngineArgs, load_model_config
from snugllm.engine.packing import pack_model
from snugllm.graph.weights import Slab
from snugllm.weights.floats import convert
from snugllm.weights.sources import dummy

STEPS, LAYERS, EXPERTS, TOP_K, WIDTH = 290, 48, 128, 8, 2048
SHAPE = Path(__file__).parents[1] / "tests/checkpoints/full_size/Qwen3-30B-A3B"


def script(trace):
    """For each token and layer, its experts."""
    rng = random.Random(0)
    rows = [[rng.sample(range(EXPERTS), TOP_K) for _ in range(LAYERS)] for _ in range(STEPS)]
    for line in trace.read_text().splitlines()[:STEPS]:
        layers = json.loads(line)["layers"]
        folded = ([each % EXPERTS for each in layers[at % len(layers)]] for at in range(LAYERS))
        spares = rng.sample(range(EXPERTS), TOP_K)
        rows.append([list(dict.fromkeys(each + spares))[:TOP_K] for each in folded])
    return rows


def reader_for(rows):
    half = WIDTH // 2

    class ScriptedReader(dummy.DummyReader):
        def vector(self, spec):
            if "post_attention" not in spec.name:
                return super().vector(spec)
            is_odd = int(spec.name.split(".")[2]) % 2
            return ((np.arange(WIDTH) >= half) == is_odd).astype(np.float32)

        def _pieces(self, spec, form):
            if spec.role == "router":
                layer, values = int(spec.name.split(".")[2]), np.zeros(spec.shape, np.float32)
                for token, row in enumerate(rows):
                    values[row[layer], token + layer % 2 * half] = 1
                yield Slab(0, convert(values, form.kind))
                return
            for slab in super()._pieces(spec, form):
                if spec.role in ("embedding", "head"):
                    middle, is_head = form.coding.middle_code, spec.role == "head"
                    slab.values[:], slab.zeros[:], slab.scales[:] = (
                        middle,
                        middle,
                        1 if is_head else 4096,
                    )
                    for at, row in enumerate(slab.values[: max(0, len(rows) - slab.first_row)]):
                        token = slab.first_row + at - is_head
                        row[[token, token + half]] = middle + 7
                yield slab

    return ScriptedReader


if __name__ == "__main__":
    trace, output = map(Path, sys.argv[1:])
    dummy.DummyReader = reader_for(script(trace))
    args = EngineArgs(model=str(SHAPE), load_format="dummy", quantization="int4")
    pack_model(args, load_model_config(args), output)
