"""Reading requests and keeping results, with no model."""

import gzip
import json
import tracemalloc
from contextlib import closing

import pytest

from snugllm._native import Ledger
from snugllm.batch.requests import ENCODING_CURE, read_entries
from snugllm.batch.results import ResultFile
from snugllm.errors import ConfigError, RequestError
from snugllm.server.admission import RequestQueue
from snugllm.server.bodies import parse_object
from snugllm.server.failures import ApiError

ROWS = [{"custom_id": name, "body": {"prompt": ["café\u00a0“x” }"]}} for name in "abc"]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    **{name: TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")},
    **{name: TEXT.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-be")},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no last newline": TEXT.rstrip().encode(),
    "blank lines": ("\n \n" + TEXT.replace("\n", " \t\n\n") + "\x1a").encode(),
    "joined files": b"".join(f"{line}\r\n".encode("utf-8-sig") for line in LINES),
    "indented": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "indented array": json.dumps(ROWS, indent="\t").encode("utf-16"),
    "array of lines": ("[\n" + ",\n".join(LINES) + "\n]").encode(),
    "pasted": f"```json\n// requests\n{TEXT}```".encode(),
    "gzip": gzip.compress(TEXT.encode(), mtime=0),
}


def entries(tmp_path, data, encoding=None):
    (tmp_path / "in").write_bytes(data)
    return list(read_entries(str(tmp_path / "in"), encoding, 1000))


def parse(entry):
    return parse_object(
        entry.data, RequestQueue(1, Ledger({"queue": 1 << 20})).admit(), ENCODING_CURE
    )


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, how):
    assert [parse(each) for each in entries(tmp_path, SAVED[how])] == ROWS


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "café"), ("cp949", "강"), ("cp1251", "я")]
)
def test_other_encodings_are_read_only_when_named(tmp_path, encoding, word):
    data = f'{{"prompt": "{word}"}}'.encode(encoding)
    with pytest.raises(RequestError, match=r"not UTF-8 text.*--encoding"):
        parse(*entries(tmp_path, data))
    assert parse(*entries(tmp_path, data, encoding)) == {"prompt": word}


@pytest.mark.parametrize(
    ("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xd8"), ("cp1252", b"\x81")]
)
def test_bytes_that_do_not_decode_fail_only_their_line(tmp_path, encoding, damage):
    data = TEXT.encode(encoding).replace("é".encode(encoding), damage, 1)
    first, *others = entries(tmp_path, data, encoding if encoding == "cp1252" else None)
    with pytest.raises(RequestError, match=r"not UTF-8 text.*--encoding"):
        parse(first)
    assert [parse(each) for each in others] == ROWS[1:]


def test_only_real_line_ends_end_a_line(tmp_path):
    row = {"prompt": "a\u2028b\x85c"}
    (entry,) = entries(tmp_path, json.dumps(row, ensure_ascii=False).encode())
    assert parse(entry) == row


def test_a_broken_or_huge_line_does_not_take_its_neighbours(tmp_path):
    found = entries(tmp_path, f"{{\n{LINES[0]}\n{'x' * 200_000}\n\n{LINES[1]}".encode())
    assert [each.line for each in found] == [1, 2, 3, 5]
    assert 1000 < len(found[2].data) < 1010
    assert [parse(found[1]), parse(found[3])] == ROWS[:2]


def test_resuming_after_a_cut_at_any_byte_keeps_exactly_the_whole_records(tmp_path):
    path = tmp_path / "out"
    with closing(ResultFile(str(path), "new")) as results:
        results.write("é", 1, {"text": "🙂"})
        results.write(None, 2, ApiError(400, "No."))
    data = path.read_bytes()
    first_end = data.index(b"\n")
    for size in (*range(0, len(data), 7), first_end, first_end + 1, len(data) - 1, len(data)):
        path.write_bytes(data[:size])
        with closing(ResultFile(str(path), "resume")) as results:
            done = [results.is_done("é", 9), results.is_done(None, 2)]
            results.begin()
        assert done == [size >= first_end, size >= len(data) - 1]
        assert path.read_bytes() == b"".join(data.splitlines(keepends=True)[: sum(done)])


@pytest.mark.parametrize("mode", ["new", "resume"])
@pytest.mark.parametrize("content", ["my notes", TEXT], ids=["notes", "requests"])
def test_another_file_is_never_touched(tmp_path, mode, content):
    (path := tmp_path / "out").write_bytes(content.encode())
    with pytest.raises(ConfigError, match="another file"):
        ResultFile(str(path), mode)
    assert path.read_bytes() == content.encode()


@pytest.mark.parametrize("missing_bytes", [0, 1, 2, 500_000])
def test_a_resumed_run_reads_a_long_result_in_little_memory(tmp_path, missing_bytes):
    path = tmp_path / "out.jsonl"
    with closing(ResultFile(str(path), "new")) as results:
        results.write("short", 1, {"text": "a"})
        results.write("long", 2, {"text": '🙂"error":null}' * 1_000_000})
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) - missing_bytes])
    tracemalloc.start()
    with closing(ResultFile(str(path), "resume")) as results:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        results.begin()
        assert results.is_done("short", 1)
        assert results.is_done("long", 2) == (missing_bytes < 2)
    assert path.read_bytes() == (whole if missing_bytes < 2 else whole[: whole.index(b"\n") + 1])
    assert peak_bytes < 4 << 20
