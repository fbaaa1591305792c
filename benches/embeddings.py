"""Embeds mixed-length passages with snugllm, sentence-transformers and ONNX Runtime in turn.

    pip install onnxruntime
    python benches/embeddings.py [--passages 192] [--sides snugllm]

Linux only. Each side has a process of its own, and is timed from text to unit vectors. A peer gets
the passages sorted by length, in batches of whichever size proves fastest for it.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
from memory_workloads import status_bytes

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (1, 4, 16)


def passages(count):
    """Runs of 5 to 160 words from Python's manual, with as many short ones as long."""
    words, rng = " ".join(topics.values()).split(), random.Random(0)
    spans = ((rng.randrange(len(words) - 160), int(5 * 32 ** rng.random())) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]


def snugllm(threads, **engine_args):
    from snugllm import LLM

    llm = LLM(MODEL, device="cpu", num_threads=threads, **engine_args)
    options = {"use_tqdm": False, "tokenization_kwargs": {"truncate_prompt_tokens": -1}}
    return lambda texts, _: [each.outputs.embedding for each in llm.embed(texts, **options)]


def sentence_transformers(threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)


def onnx_runtime(threads, file):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, f"onnx/{file}.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts, batch_size):
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(each) for each in tokens]), np.empty((len(texts), 384))
        for batch in np.split(order, range(batch_size, len(order), batch_size)):
            width = len(tokens[batch[-1]])
            ids = np.array([tokens[i] + [0] * (width - len(tokens[i])) for i in batch])
            mask = np.minimum(ids, 1)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[batch] = np.einsum("bth,bt->bh", session.run(None, inputs)[0], mask.astype("f"))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


SIDES = {
    "sentence-transformers float32": (sentence_transformers, {}),
    "ONNX Runtime float32": (onnx_runtime, {"file": "model"}),
    "ONNX Runtime int8": (onnx_runtime, {"file": "model_quantized"}),
    "snugllm float32": (snugllm, {"dtype": "float32"}),
    "snugllm float16": (snugllm, {}),
    "snugllm int8": (snugllm, {"quantization": "int8"}),
}


def serve(name, threads, connection):
    start, settings = SIDES[name]
    embed = start(threads, **settings)
    while job := connection.recv():
        started = time.perf_counter()
        vectors = embed(*job)
        seconds = time.perf_counter() - started
        connection.send((seconds, status_bytes("VmHWM") / 2**20, np.array(vectors)))


class Side:
    def __init__(self, name, threads, texts):
        self.name, self.runs = name, []
        self._connection, theirs = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        self._process = spawn.Process(target=serve, args=(name, threads, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.run(texts[:8], 4)
        sizes = (None,) if name.startswith("snugllm") else BATCH_SIZES
        self.batch_size = min(sizes, key=lambda size: size and self.run(texts, size)[0])

    def run(self, texts, batch_size):
        self._connection.send((texts, batch_size))
        result = self._connection.recv()
        time.sleep(0.1)  # Its threads spin for a while.
        return result

    def close(self):
        self._connection.send(None)
        self._process.join()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--passages", type=int, default=192)
    parser.add_argument("--sides", default="", help="A regex over the sides' names.")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    texts = passages(options.passages)
    sides = [Side(it, options.threads, texts) for it in SIDES if re.search(options.sides, it)]
    for repeat in range(options.repeats):
        for side in sides[:: -1 if repeat % 2 else 1]:
            side.runs.append(side.run(texts, side.batch_size))
    print("| Engine | Batch | Passages/s | Runs | Peak MiB | Least cosine to the first |")
    for side in sides:
        side.close()
        rates = [len(texts) / seconds for seconds, _, _ in side.runs]
        _, peak, vectors = side.runs[-1]
        cosine = (vectors * sides[0].runs[-1][2]).sum(1).min()
        print(
            f"| {side.name} | {side.batch_size or '-'} | {statistics.median(rates):.0f} "
            f"| {', '.join(f'{each:.0f}' for each in rates)} | {peak:.0f} | {cosine:.6f} |"
        )


if __name__ == "__main__":
    main()
