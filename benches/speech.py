"""Word errors, time and peak memory on one long recording, beside faster-whisper at int8.

    python benches/speech.py --peer-python PYTHON --peer-model FOLDER --voice VOICE.onnx ...

PYTHON has faster-whisper and piper-tts, and FOLDER is the same model from CTranslate2's
`ct2-transformers-converter`. Each of Piper's voices reads speech.txt, into `--recording`.
Each engine then runs in a process of its own, and the engines take turns in every round. The time
is from the file's name to its text, with the model loaded. Both decode greedily, with fallback.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

from memory_workloads import status_bytes

TEXT = Path(__file__).with_name("speech.txt")
MIB = 1 << 20


def speak(options):
    from piper import PiperVoice

    voices = [PiperVoice.load(each) for each in options.voice]
    rate = voices[0].config.sample_rate
    with wave.open(str(options.recording), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        for voice in voices:
            for sentence in voice.synthesize(" ".join(TEXT.read_text(encoding="utf-8").split())):
                file.writeframes(sentence.audio_int16_bytes + bytes(2 * (rate // 4)))


def load_snugllm(options, quantization, timestamps):
    from snugllm import LLM
    from snugllm.media.speech.prompter import Task

    llm = LLM(options.model, quantization=quantization, num_threads=options.threads)

    def transcribe(path):
        prompt = llm._engine.media.transcription(path, Task(timestamps=timestamps))
        return llm.generate(prompt, use_tqdm=False)[0].outputs[0].text

    return transcribe, llm


def load_peer(options, timestamps):
    from faster_whisper import WhisperModel

    model = WhisperModel(
        options.peer_model, device="cpu", compute_type="int8", cpu_threads=options.threads
    )

    def transcribe(path):
        segments, _ = model.transcribe(str(path), beam_size=1, without_timestamps=not timestamps)
        return "".join(each.text for each in segments)

    return transcribe, model


ENGINES = {
    "snugllm int8": lambda options: load_snugllm(options, "int8", False),
    "snugllm int8, timestamps": lambda options: load_snugllm(options, "int8", True),
    "snugllm 16-bit": lambda options: load_snugllm(options, None, False),
    "faster-whisper int8": lambda options: load_peer(options, False),
    "faster-whisper int8, timestamps": lambda options: load_peer(options, True),
}


def peak_bytes():
    """The high-water marks of this process and its children, added up whole."""
    files = Path("/proc/self/task").glob("*/children")
    pids = ["self", *(pid for each in files for pid in each.read_text().split())]
    return sum(status_bytes("VmHWM", pid) for pid in pids)


def measure(options):
    transcribe, _loaded = ENGINES[options.run](options)
    start = time.perf_counter()
    text = transcribe(options.recording)
    print(json.dumps({"seconds": time.perf_counter() - start, "peak": peak_bytes(), "text": text}))


def word_errors(reference, text):
    """Levenshtein's distance between the words, over their number. Case and marks do not count."""
    wanted, found = (re.findall(r"[\w']+", each.lower()) for each in (reference, text))
    row = list(range(len(found) + 1))
    for count, word in enumerate(wanted, 1):
        above, row = row, [count]
        for index, other in enumerate(found):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1] / len(wanted)


def child(python, job):
    done = subprocess.run(
        [python, __file__, *sys.argv[1:], "--run", job], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--peer-model", required=True)
    parser.add_argument("--voice", action="append", required=True)
    parser.add_argument(
        "--recording", type=Path, default=Path(tempfile.gettempdir(), "snugllm-speech.wav")
    )
    parser.add_argument("--engine", action="append", choices=ENGINES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return speak(options) if options.run == "speak" else measure(options)
    if not options.recording.exists():
        child(options.peer_python, "speak")
    results = {name: [] for name in options.engine or ENGINES}
    for _ in range(options.rounds):
        for name, runs in results.items():
            python = sys.executable if name.startswith("snugllm") else options.peer_python
            runs.append(json.loads(child(python, name).splitlines()[-1]))
    reference = TEXT.read_text(encoding="utf-8") * len(options.voice)
    with wave.open(str(options.recording)) as file:
        print(f"{file.getnframes() / file.getframerate():.0f} s, {len(reference.split())} words\n")
    print("| Engine | Word errors, % | Seconds | Peak MiB |\n|---|--:|--:|--:|")
    for name, runs in results.items():
        figures = ((word_errors(reference, r["text"]), r["seconds"], r["peak"]) for r in runs)
        errors, seconds, peak = map(statistics.median, zip(*figures, strict=True))
        print(f"| {name} | {100 * errors:.1f} | {seconds:.1f} | {peak / MIB:.0f} |")


if __name__ == "__main__":
    main()
