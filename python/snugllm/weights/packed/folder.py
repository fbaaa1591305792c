"""The folder of a save: its small files, and how it takes its place all at once."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.files import VOCABULARIES
from snugllm.config.gguf.model import GgufFile
from snugllm.config.sharded import (
    MANIFEST,
    MARKER,
    PACKED,
    PROGRAMS,
    PROGRAMS_TOKENIZER,
    VOCABULARY,
)
from snugllm.errors import ConfigError

_MODEL_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
)
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_TEMPLATES = "additional_chat_templates"
_NAMED_TEMPLATES = (f"{_TEMPLATES}/default.jinja", f"{_TEMPLATES}/tool_use.jinja")
# A file of weights, or a pooling model's stage.
_PART = re.compile(
    r"rank-\d+-part-\d+\.(weights|safetensors)"
    r"|\d+_(Pooling|Dense|LogitScore)(/config\.json|/model\.safetensors)?"
)
_OURS = {
    PACKED,
    PROGRAMS,
    PROGRAMS_TOKENIZER,
    MANIFEST,
    VOCABULARY,
    "config.json",
    *_MODEL_FILES,
    *_TOKENIZER_FILES,
    *VOCABULARIES,
    "merges.txt",
    _TEMPLATES,
    *_NAMED_TEMPLATES,
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
}


@contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that becomes `target` if the block completes, and is removed if not."""
    # A name has at most 255 bytes, and a character up to four.
    stem = f".{target.name[:50]}.{secrets.token_hex(4)}"
    draft, old = target.parent / f"{stem}.partial", target.parent / f"{stem}.replaced"
    try:
        _require_replaceable(target, overwrite)
        draft.mkdir(parents=True)
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
        _require_replaceable(target, overwrite)
        try:
            with suppress(FileNotFoundError):
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {target}: {error.strerror or error}. Make room, or choose another path."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def copy_small_files(
    folder: Path, config: ModelConfig, args: EngineArgs, template: str | None
) -> None:
    """config.json is written with `hf_overrides` applied, and a `template` replaces the model's."""
    tokenizer = config.tokenizer_files(args)
    paths = [] if config.gguf else [*map(config.files.path, _MODEL_FILES)]
    content = {**config.hf, "dtype": config.dtype, MARKER: True}
    if isinstance(tokenizer, GgufFile):
        (folder / VOCABULARY).write_bytes(tokenizer.without_tensors())
        content[MARKER] = VOCABULARY
        if tokenizer.name == VOCABULARY:
            paths.append(tokenizer.files.path("chat_template.jinja"))
    else:
        paths += [*map(tokenizer.path, _TOKENIZER_FILES), vocabulary := tokenizer.vocabulary()]
        if vocabulary and vocabulary.name == "vocab.json":
            paths += tokenizer.fetch(["merges.txt"])
        for name in _NAMED_TEMPLATES if template is None else ():
            if named := tokenizer.path(name):
                (folder / _TEMPLATES).mkdir(exist_ok=True)
                shutil.copyfile(named, folder / name)
    for path in filter(None, paths):
        shutil.copyfile(path, folder / path.name)
    if template is not None:
        (folder / "chat_template.jinja").write_bytes(template.encode())
    if config.gguf:
        (folder / "generation_config.json").write_text(json.dumps(config.generation))
    if "torch_dtype" in content:
        content["torch_dtype"] = config.dtype
    (folder / "config.json").write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _is_ours(name: str) -> bool:
    return name in _OURS or bool(_PART.fullmatch(name))


def _require_replaceable(target: Path, overwrite: bool) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise ConfigError(f"{target} is a file. Give a new folder for the packed model.")
    if os.path.ismount(target) or target == Path.cwd():
        raise ConfigError(
            f"{target} is a mount point or the working directory, so it cannot be replaced in one "
            f"step. Give a folder inside it, such as {target / 'model'}."
        )
    names = sorted(os.listdir(target))
    for each in filter(Path.is_dir, [target / name for name in names if _is_ours(name)]):
        names += [f"{each.name}/{name}" for name in sorted(os.listdir(each))]
    foreign = [name for name in names if not _is_ours(name)]
    if names and (foreign or not {PACKED, MANIFEST} & {*names}):
        raise ConfigError(
            f"{target} already exists and holds {(foreign or names)[0]}, which is not part of a "
            "packed model and is never overwritten. Give a new or empty folder."
        )
    if names and not overwrite:
        raise ConfigError(
            f"{target} already holds a packed model. Give another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
