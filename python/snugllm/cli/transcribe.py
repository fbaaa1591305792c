"""`snugllm transcribe`: recordings in, text or subtitles out."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import queue
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from snugllm.cli.engine_flags import add_engine_flags, engine_arguments
from snugllm.cli.media import file_or_url
from snugllm.config import EngineArgs, load_model_config
from snugllm.errors import ConfigError, RequestError, StepError
from snugllm.media.processors import load_processor
from snugllm.media.speech.languages import language_code
from snugllm.media.speech.prompter import Task
from snugllm.media.speech.transcript import TIMED_FORMATS, Format, Transcript
from snugllm.progress import progress_bar
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm.engine.engine import Engine
    from snugllm.engine.request import Delta, Request
    from snugllm.engine.thread import EngineThread
    from snugllm.media.speech.transcription import Recording

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "openai/whisper-base"
_SUFFIXES = {"text": ".txt", "json": ".json", "verbose_json": ".json", "srt": ".srt", "vtt": ".vtt"}
_POLL_SECONDS = 0.2
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] FILE [FILE ...] [options]"
    parser.add_argument(
        "--language",
        help="What is spoken, as a code, a locale or a name: pt, pt-BR, Portuguese. Unset follows "
        "the model's generation config, or else is detected.",
    )
    parser.add_argument(
        "--task", choices=("transcribe", "translate"), help="translate writes English."
    )
    parser.add_argument(
        "--output-format",
        choices=get_args(Format),
        type=lambda name: "text" if name == "txt" else name,
        default="text",
        help="verbose_json, srt and vtt have timestamps. Unset is text.",
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        metavar="FOLDER",
        help="Write a file there for each recording, and nothing to stdout.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace files in that folder.")
    parser.add_argument(
        "--prompt", metavar="TEXT", help="What was said before, such as names to spell that way."
    )
    parser.add_argument(
        "--temperature", metavar="X", help="Unset is greedy, and higher for a window that loops."
    )
    add_engine_flags(parser)
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help=f"Audio or video, as a path or a URL. With no MODEL, {DEFAULT_MODEL} hears it.",
    )


def run(options: argparse.Namespace) -> int:
    sources = _take_sources(options)
    targets = _targets(sources, options)
    if options.language:
        language_code(options.language)
    given = {} if options.temperature is None else {"temperature": options.temperature}
    SamplingParams(**given)
    # Recordings are taken in turn, so there is never a second sequence to plan for.
    args = EngineArgs.create(**{"max_num_seqs": 1} | engine_arguments(options))
    processor = load_processor(config := load_model_config(args))
    if processor is None or not processor.window_samples:
        raise ConfigError(f"{config.name} cannot transcribe. Use one such as {DEFAULT_MODEL}.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A transcript is UTF-8 wherever it is sent, since its language may be any.
        sys.stdout.reconfigure(encoding="utf-8")

    from snugllm.engine.engine import Engine
    from snugllm.engine.thread import EngineThread

    engine = Engine(args)
    params = SamplingParams(**engine.defaults.values | given)
    num_failed = 0
    with contextlib.closing(EngineThread(engine)) as thread:
        for source, target in zip(sources, targets, strict=True):
            try:
                result, is_cut = _transcribe(engine, thread, source, params, options)
                num_failed += is_cut
                if target is not None:
                    target.write_text(result, encoding="utf-8")
            except (RequestError, StepError, OSError) as error:
                if getattr(error, "param", None) in ("language", "model", "response_format"):
                    raise
                num_failed += 1
                print(f"snugllm: error: {_name(source)}: {error}", file=sys.stderr)
                continue
            if target is None:
                print(_labelled(result, source, len(sources), options), end="", flush=True)
    return 1 if num_failed else 0


def _take_sources(options: argparse.Namespace) -> list[Path | str]:
    """The first word is the model only if it is no recording, and a recording follows it."""
    first, names = options.model_tag, options.files
    is_named = options.model is not None and "model" not in getattr(options, "from_file", ())
    if first is not None and (is_named or not names or "://" in first or Path(first).is_file()):
        options.model_tag, names = None, [first, *names]
    if options.model_tag is None and options.model is None:
        options.model = DEFAULT_MODEL
    if not names:
        raise RequestError("No recording is given. Name one, as in: snugllm transcribe talk.mp3")
    return [file_or_url(name, "The recording", "audio") for name in names]


def _targets(sources: list[Path | str], options: argparse.Namespace) -> list[Path | None]:
    """Checked before the model loads, so that no work is lost to a bad name."""
    folder, form = options.output_dir, options.output_format
    if folder is None:
        if len(sources) > 1 and form in ("srt", "vtt"):
            raise ConfigError(f"One {form} file cannot hold several recordings. Add --output-dir.")
        return [None] * len(sources)
    stems = [Path(str(source).partition("?")[0]).stem for source in map(_name, sources)]
    targets = [folder.expanduser() / f"{stem}{_SUFFIXES[form]}" for stem in stems]
    for target, count in Counter(targets).items():
        if count > 1:
            raise ConfigError(f"{count} recordings would be written to {target}. Rename one.")
        if target.exists() and not options.overwrite:
            raise ConfigError(f"{target} exists. Add --overwrite, or choose another --output-dir.")
    try:
        folder.expanduser().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--output-dir {folder} cannot be made: {error.strerror}.") from None
    return list(targets)


def _transcribe(
    engine: Engine,
    thread: EngineThread,
    source: Path | str,
    params: SamplingParams,
    options: argparse.Namespace,
) -> tuple[str, bool]:
    """What to write, and whether part of the recording is missing from it."""
    task = Task(options.task, options.language, options.output_format in TIMED_FORMATS)
    prompt = engine.media.transcription(source, task, options.prompt)
    request = engine.preparer.prepare(prompt, params)
    transcript = cast("Recording", request.media).transcript
    text = "".join(_texts(thread, request, transcript, Path(_name(source)).name)).strip()
    if transcript.is_cut:
        logger.warning(
            "Part of %s was cut at %d tokens. Shorten --prompt, or raise --max-model-len.",
            _name(source),
            request.max_tokens,
        )
    result = transcript.render(text, options.output_format)
    if isinstance(result, dict):
        result = json.dumps({"file": _name(source)} | result, ensure_ascii=False) + "\n"
    return f"{result}\n" if options.output_format == "text" else result, transcript.is_cut


def _texts(
    thread: EngineThread, request: Request, transcript: Transcript, title: str
) -> Iterator[str]:
    deltas: queue.SimpleQueue[Delta] = queue.SimpleQueue()
    interval = _POLL_SECONDS if sys.stderr.isatty() else 5.0
    with progress_bar(
        title, transcript.seconds, bar_format=_BAR, smoothing=0, mininterval=interval
    ) as bar:
        try:
            thread.submit({"0": request}, deltas.put)
            finished = False
            while not finished:
                # In short spells, because on Windows Ctrl-C cannot interrupt a wait.
                with contextlib.suppress(queue.Empty):
                    delta = deltas.get(timeout=_POLL_SECONDS)
                    if delta.error is not None:
                        raise delta.error
                    finished = delta.finished
                    yield delta.text
                bar.n = transcript.seconds_done
                bar.update(0)
        finally:
            thread.abort(["0"])


def _labelled(result: str, source: Path | str, count: int, options: argparse.Namespace) -> str:
    is_plain = count > 1 and options.output_format == "text"
    return f"==> {_name(source)} <==\n{result}" if is_plain else result


def _name(source: Path | str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return str(source).encode(errors="replace").decode()[:500]
