"""Time to the first token about one image, and peak memory, beside transformers and llama.cpp.

    python benches/media.py [--llama-server PATH --gguf MODEL.gguf --mmproj MMPROJ.gguf]

Each engine runs in a process of its own, and the engines take turns in every round. A process
warms up on one tile of another picture, answers a question about a JPEG, and then a second one.
"""

import argparse
import base64
import json
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memory_workloads import status_bytes

QUESTIONS = ("Describe this picture.", "What colour is the ball?")
MIB = 1 << 20


def conversation(image_part, question):
    return [{"role": "user", "content": [image_part, {"type": "text", "text": question}]}]


def timed(ask, image):
    """`ask` returns the length of the prompt and the first token."""
    result = {}
    for name, question in zip(("first", "second"), QUESTIONS, strict=True):
        start = time.perf_counter()
        found = ask(image, question)
        result[name] = time.perf_counter() - start
        result.setdefault("tokens", found[0])
        result.setdefault("answer", found[1])
    return result


def run_snugllm(options):
    from snugllm import LLM, SamplingParams

    llm = LLM(options.model)
    params = SamplingParams(temperature=0, max_tokens=1)

    def ask(image, question, **kwargs):
        messages = conversation({"type": "image", "image": Path(image)}, question)
        [output] = llm.chat(messages, params, use_tqdm=False, mm_processor_kwargs=kwargs)
        return len(output.prompt_token_ids), output.outputs[0].text

    ask(options.warm_up, QUESTIONS[0], do_image_splitting=False)
    return timed(ask, options.image) | {"peak": status_bytes("VmHWM")}


def run_transformers(options):
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(options.threads)
    processor = AutoProcessor.from_pretrained(options.model)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)

    def ask(image, question, **kwargs):
        messages = conversation({"type": "image"}, question)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(image)], return_tensors="pt", **kwargs)
        ids = model.generate(**inputs, max_new_tokens=1, do_sample=False)[0]
        return len(ids) - 1, processor.decode(ids[-1:])

    ask(options.warm_up, QUESTIONS[0], do_image_splitting=False)
    return timed(ask, options.image) | {"peak": status_bytes("VmHWM")}


def run_llama(options):
    """Through llama-server, so that a second question can use its prompt cache."""
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [options.llama_server, "-m", options.gguf, "--mmproj", options.mmproj]
    command += ["--host", "127.0.0.1", "--port", port, "-t", options.threads, "-np", 1, "-c", 2048]
    server = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def ready():
        try:
            return client.get("/health").is_success
        except httpx.TransportError:
            return False

    def ask(image, question):
        url = "data:image/jpeg;base64," + base64.b64encode(Path(image).read_bytes()).decode()
        messages = conversation({"type": "image_url", "image_url": {"url": url}}, question)
        body = {"messages": messages, "max_tokens": 1, "temperature": 0}
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]

    try:
        while not ready():
            if server.poll() is not None:
                raise RuntimeError("llama-server did not start")
            time.sleep(0.1)
        # It warms up as it starts.
        return timed(ask, options.image) | {"peak": status_bytes("VmHWM", server.pid)}
    finally:
        server.terminate()
        server.wait()


ENGINES = {"snugllm": run_snugllm, "transformers": run_transformers, "llama.cpp": run_llama}


def draw(path, size, color):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, "skyblue")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), size[1] / 4, color)
    image.save(path)
    return str(path)


def default_threads(model):
    """The peers get as many threads as snugllm takes."""
    import snugllm

    return snugllm.plan(model).num_threads


def measure(engine, image, warm_up, threads):
    command = [sys.executable, __file__, *sys.argv[1:], "--child", engine]
    command += ["--image", image, "--warm-up", warm_up, "--threads", str(threads)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{engine} failed:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(engine, result, file=sys.stderr)
    return result


def report(results, options):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next(
        (each.partition(": ")[2] for each in lines if "model name" in each), platform.machine()
    )
    print(f"{options.model} on {cpu}, {options.threads} threads, median of {options.rounds}\n")
    print("| Engine | Prompt tokens | First token, s | Second question, s | Peak MiB |")
    print("|---|---|---|---|---|")
    for engine, runs in results.items():
        first, second, peak = (
            statistics.median(run[key] for run in runs) for key in ("first", "second", "peak")
        )
        print(
            f"| {engine} | {runs[0]['tokens']} | {first:.2f} | {second:.2f} | {peak / MIB:,.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM")
    parser.add_argument("--image", help="a JPEG; the default is a drawing")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 320), help="of the drawing")
    parser.add_argument("--threads", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    for name in ("--llama-server", "--gguf", "--mmproj"):
        parser.add_argument(name)
    for name in ("--child", "--warm-up"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.threads = options.threads or default_threads(options.model)
    if options.child:
        print(json.dumps(ENGINES[options.child](options)))
        return
    results = {each: [] for each in options.engines if each != "llama.cpp" or options.llama_server}
    with tempfile.TemporaryDirectory() as folder:
        image = options.image or draw(Path(folder, "image.jpg"), options.size, "red")
        warm_up = draw(Path(folder, "warm-up.jpg"), (256, 256), "green")
        for _ in range(options.rounds):
            for engine, runs in results.items():
                runs.append(measure(engine, image, warm_up, options.threads))
    report(results, options)


if __name__ == "__main__":
    main()
