"""What a costly media file does to a server's memory, and to another client's stream.

    python benches/media_stalls.py

The server gets a budget just above the least that starts. For each file it prints the outcome, the
longest pause in a text stream that runs meanwhile, and the process tree's peak so far.
"""

import argparse
import io
import itertools
import json
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import av
import httpx
import numpy as np
import psutil
from PIL import Image

import snugllm

MIB = 1 << 20


def saved(picture, form, **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def text_chunks():
    """60 KB, which hold 60 MB of text before the pixels."""
    data, chunks = saved(Image.new("RGB", (64, 64)), "PNG"), b""
    for index in range(60):
        body = b"iTXt%d\0\1\0\0\0%b" % (index, zlib.compress("😀".encode() + bytes(MIB - 99)))
        chunks += struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return data[:33] + chunks + data[33:]


def passes():
    data = saved(Image.new("L", (4000, 3000)), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 20_000 + data[-2:]


def clip(width, height, num_frames, repeats=1):
    """One keyframe and what follows it, again and again."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "crf": "35"})
        stream.width, stream.height, packets = width, height, []
        ramp = np.arange(width, dtype=np.uint8)
        for index in range(num_frames):
            planes = np.tile(np.roll(ramp, 8 * index), (height * 3 // 2, 1))
            packets += stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p"))
        packets += stream.encode()
        for time_, each in enumerate(packets * repeats):
            packet = av.Packet(bytes(each))
            packet.stream, packet.time_base = stream, each.time_base
            packet.pts, packet.dts, packet.is_keyframe = time_, time_, each.is_keyframe
            container.mux(packet)
    return file.getvalue()


FILES = {
    "A PNG with 60 compressed text chunks": ("image", text_chunks),
    "A JPEG with 20,000 passes": ("image", passes),
    "An 8K clip": ("video", lambda: clip(7680, 4320, 2)),
    "A 5-minute 1080p clip": ("video", lambda: clip(1920, 1080, 250, 30)),
}


class Watch:
    """Keeps a stream open, and samples the tree's private pages and its libraries' once."""

    def __init__(self, client, pid):
        self.peak, self.times, self.is_over = 0, [], False
        self._client, self._server = client, psutil.Process(pid)
        for each in (self._sample, self._stream):
            threading.Thread(target=each, daemon=True).start()

    def _sample(self):
        for count in itertools.takewhile(lambda _: not self.is_over, itertools.count()):
            try:
                if count % 10 == 0:
                    found = self._server.children()
                    children = [each for each in found if "snugllm-worker" in each.cmdline()]
                held = [each.memory_info() for each in (self._server, *children)]
                total = sum(each.rss - each.shared for each in held)
                self.peak = max(self.peak, total + max(each.shared for each in held))
            except psutil.Error:
                children = []
            time.sleep(0.01)

    def _stream(self):
        body = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "stream": True}
        while not self.is_over:
            with self._client.stream("POST", "/v1/completions", json=body) as response:
                for _ in itertools.takewhile(lambda _: not self.is_over, response.iter_lines()):
                    self.times.append(time.monotonic())


def ask(client, modality, path):
    content = [{"type": f"{modality}_url", f"{modality}_url": {"url": path.as_uri()}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    reply = client.post("/v1/chat/completions", json=body)
    if reply.is_error:
        print(reply.json()["error"]["message"], file=sys.stderr)
    return reply.status_code


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--frames", type=int, default=8, help="How many of a clip's are used.")
    parser.add_argument("--only", default="", help="Part of the names of the files to send.")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), Path(folder))


def measure(options, folder):
    files = {name: each for name, each in FILES.items() if options.only in name}
    for name, (_, make) in files.items():
        (folder / name).write_bytes(make())
    (plain := folder / "plain").write_bytes(saved(Image.new("RGB", (64, 64)), "PNG"))
    arguments = {
        "allowed_local_media_path": str(folder),
        "quantization": "int8",
        "max_model_len": 1024,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 48 * MIB,
        "mm_processor_cache_gb": 0,
        "max_queued_bytes": 64 * MIB,
        "mm_processor_kwargs": {"do_image_splitting": False},
        "media_io_kwargs": {"video": {"num_frames": options.frames}},
    }
    budget = snugllm.plan(options.model, serving=True, **arguments).peak_bytes + MIB
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (f"--{name}={json.dumps(value).strip(chr(34))}" for name, value in arguments.items())
    words = ["serve", options.model, f"--port={port}", f"--memory-budget={budget}", *flags]
    server = subprocess.Popen([sys.executable, "-m", "snugllm", *words], stderr=subprocess.DEVNULL)
    try:
        transport = httpx.HTTPTransport(retries=8)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, transport=transport)
        client.get("/health").raise_for_status()
        watch = Watch(client, server.pid)
        print(f"The budget is {budget / MIB:.0f} MiB.\n")
        print("| File | Status | Seconds | Longest pause, s | Peak MiB |\n|---|--:|--:|--:|--:|")
        for name, (modality, _) in files.items():
            start = time.monotonic()
            status, end = ask(client, modality, folder / name), time.monotonic()
            client.get("/health").raise_for_status()
            assert ask(client, "image", plain) == 200
            pause = np.diff(
                [start, *(each for each in watch.times if start < each < end), end]
            ).max()
            print(
                f"| {name} | {status} | {end - start:.1f} | {pause:.2f} | {watch.peak / MIB:.0f} |"
            )
        watch.is_over = True
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
