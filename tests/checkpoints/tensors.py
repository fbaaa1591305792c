"""Random weights, large enough that a wrong detail changes the logits."""

import json
import math
import struct

import numpy as np


class Tensors(dict):
    def __init__(self, seed):
        super().__init__()
        self._random = np.random.default_rng(seed)

    def normal(self, name, *shape, mean=0.0, deviation=0.3):
        self[name] = self._random.normal(mean, deviation, shape).astype(np.float32)

    def linear(self, name, *shape, bias=False):
        self.normal(f"{name}.weight", *shape, deviation=1.2 / math.sqrt(math.prod(shape[1:])))
        if bias:
            self.normal(f"{name}.bias", shape[0])

    def norm(self, name, width, bias=False, mean=1.0):
        self.normal(f"{name}.weight", width, mean=mean, deviation=0.2)
        if bias:
            self.normal(f"{name}.bias", width, deviation=0.2)

    def save(self, path, dtype):
        """Writes safetensors directly, since the numpy binding has no bfloat16."""
        kind = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}[dtype]
        header, chunks, offset = {"__metadata__": {"format": "pt"}}, [], 0
        for name, array in self.items():
            if dtype == "bfloat16":
                chunks.append((array.view(np.uint32) >> 16).astype("<u2").tobytes())
            else:
                chunks.append(array.astype(dtype).tobytes())
            span = [offset, offset := offset + len(chunks[-1])]
            header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *chunks]))
