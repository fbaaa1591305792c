"""From a model's name to its GGUF file: a path, `folder:TAG`, `owner/repo:TAG` or a folder."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from snugllm.config.files import ModelFiles
from snugllm.config.gguf.header import MAGIC
from snugllm.config.sharded import VOCABULARY
from snugllm.errors import ModelError

_SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<ending>\.gguf)", re.I)
_TAGGED = re.compile(r"(?P<place>.{2,}):(?P<tag>[\w.-]+)")
_IN_REPOSITORY = re.compile(r"(?P<place>\w[\w.-]*/\w[\w.-]*)/(?P<file>.+\.gguf)", re.I)
_TAG = re.compile(r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*)(?=[-.])", re.I)
# Files that lie beside a model's, and often carry the same tags.
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.I)
_NAMES_SHOWN = 30

OpenFiles = Callable[[str], ModelFiles]


def find_named(model: str, open_files: OpenFiles) -> tuple[ModelFiles, str] | None:
    """The place and the first file, if the name itself says that it is GGUF."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return None
    if os.path.isfile(path):
        return (open_files(str(path.absolute().parent)), _first(path.name)) if _is(path) else None
    match = _IN_REPOSITORY.fullmatch(model)
    if match and not os.path.exists(path.parts[0]):
        return open_files(match["place"]), _first(match["file"])
    if model.lower().endswith(".gguf") and not _could_be_repository(model):
        raise ModelError(f"There is no file {model}. Check the path.")
    if "://" in model or not (match := _TAGGED.fullmatch(model)):
        return None
    files, tag = open_files(match["place"]), match["tag"]
    # What is in the cache starts without the network, unless it may be a twin of what was asked.
    found = _tagged(_models(files.present_paths()), tag, twins=files.is_local)
    names = [] if found else _models(files.paths())
    if found := found or _tagged(names, tag, twins=True):
        # A model's other parts, such as a draft head, put a word before its name.
        if not all(_stem(each, tag).endswith(_stem(found[0], tag)) for each in found):
            raise ModelError(
                f"{files.name} has several models with the tag {tag!r}: {_listed(sorted(found))}. "
                f"Choose one, as in {files.name}/{found[0]}."
            )
        return files, found[0]
    choices = f"It has {_choices(names)}." if names else files.missing_file_advice()
    raise ModelError(f"{files.name} has no GGUF file with the tag {tag!r}. {choices}")


def find_within(files: ModelFiles) -> str | None:
    """The one model among a place's GGUF files."""
    paths = [each for each in files.paths() if PurePosixPath(each).name != VOCABULARY]
    names = _models(paths)
    if len(names) > 1:
        example = _labels(names)[(_tagged(names, "Q4_K_M", twins=True) or names)[0]]
        raise ModelError(
            f"{files.name} holds several GGUF files: {_choices(names)}. Choose one, as in "
            f"{files.name}{'/' if example.lower().endswith('.gguf') else ':'}{example}."
        )
    # A companion alone is opened, so that its header says what it is.
    return next(iter(names or (each for each in paths if each.lower().endswith(".gguf"))), None)


def split_names(first: str) -> list[str]:
    """All of a model's files, as the first one's name implies them."""
    if not (match := _SPLIT.fullmatch(first)):
        return [first]
    numbers = range(1, max(int(match["count"]), 1) + 1)
    return [f"{match['stem']}-{n:05}-of-{match['count']}{match['ending']}" for n in numbers]


def _is(path: Path) -> bool:
    """Other programs' caches keep GGUF files under names with no ending."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == MAGIC
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _could_be_repository(model: str) -> bool:
    return model.count("/") == 1 and model[0].isalnum() and not os.path.exists(model.split("/")[0])


def _first(name: str) -> str:
    return split_names(name)[0]


def _models(paths: list[str]) -> list[str]:
    ggufs = (each for each in paths if each.lower().endswith(".gguf"))
    return sorted(
        {_first(each) for each in ggufs if not _COMPANION.search(PurePosixPath(each).name)}
    )


def _tagged(names: list[str], tag: str, twins: bool) -> list[str]:
    """Those that carry the tag, the fewest hyphens first. A twin has `UD-` before it."""
    before = r"(?<![^-./])" + ("" if twins else "(?<!UD-)")
    pattern = re.compile(rf"{before}{re.escape(tag)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.I)
    found = [name for name in names if pattern.search(name)]
    return sorted(found, key=lambda name: _SPLIT.sub(r"\g<stem>", name).count("-"))


def _stem(name: str, tag: str) -> str:
    """What names the model in a path: the letters and digits before its last tag."""
    before = name.lower().rpartition(tag.lower())[0]
    return re.sub(rf"{re.escape(tag.lower())}|\bud-|[^a-z0-9]", "", before)


def _label(name: str) -> str:
    tags = _TAG.findall(name)
    return str(tags[-1]) if tags and _tagged([name], tags[-1], twins=True) else name


def _labels(names: list[str]) -> dict[str, str]:
    """Each one's tag, or its name if it shares that."""
    labels = {name: _label(name) for name in names}
    counts = Counter(labels.values())
    return {name: name if counts[label] > 1 else label for name, label in labels.items()}


def _choices(names: list[str]) -> str:
    return _listed(list(_labels(names).values()))


def _listed(labels: list[str]) -> str:
    return ", ".join(labels[:_NAMES_SHOWN]) + " and more" * (len(labels) > _NAMES_SHOWN)
