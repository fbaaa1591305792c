"""Lookarounds and word boundaries, which llguidance's regexes lack, as patterns without them.

A lookahead at the start is a pattern of its own that must also match. Any other is left out, and
the check of the finished answer sees to it.
"""

import re

_PIECE = re.compile(
    r"\\[pPxu]\{[^}]*\}|\\x..|\\u....|\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\(\?:|\(\?P?<\w+>"
    r"|\{\d+,?\d*\}|.",
    re.DOTALL,
)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_ANY = r"[\s\S]"


def without_lookarounds(pattern: str) -> list[str]:
    """Patterns that a text must all match."""
    pieces = _PIECE.findall(pattern)
    if not any(each in _LOOKAROUNDS or each in _BOUNDARIES for each in pieces):
        return [pattern]
    others: list[str] = []
    if len(_alternatives(pieces)) == 1:
        # A text that matches from its start is a text that matches.
        start = int(pieces[0] == "^")
        while pieces[start : start + 1] in (["(?="], ["(?!"]):
            end = _closing(pieces, start)
            inside = _plain(pieces[start + 1 : end])
            for way in _alternatives(inside) if pieces[start] == "(?!" else ():
                others += _complement(way)
            if pieces[start] == "(?=":
                others.append("|".join(_anchored(way) for way in _alternatives(inside)))
            start = end + 1
    # So is one that matches to its end, and nothing can then break a boundary there.
    rest = "".join(each for each in _plain(pieces) if each not in ("^", "$"))
    is_whole = "$" in _plain(pieces) or any(each in _BOUNDARIES for each in pieces)
    return [f"^(?:{rest})" + "$" * is_whole, *others]


def _anchored(pieces: list[str]) -> str:
    return "^" + "".join(each for each in pieces if each != "^")


def _closing(pieces: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(pieces)):
        depth += pieces[index].startswith("(") - (pieces[index] == ")")
        if depth == 0:
            return index
    raise ValueError("a pattern has a group that is never closed.")


def _plain(pieces: list[str]) -> list[str]:
    kept, index = [], 0
    while index < len(pieces):
        if pieces[index] in _LOOKAROUNDS:
            index = _closing(pieces, index)
        elif pieces[index] not in _BOUNDARIES:
            kept.append(pieces[index])
        index += 1
    return kept


def _alternatives(pieces: list[str]) -> list[list[str]]:
    ways: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and depth == 0:
            ways.append([])
        else:
            ways[-1].append(piece)
    return ways


def _complement(pieces: list[str]) -> list[str]:
    """Patterns for the texts whose start does not match, for the forms that people write."""
    pieces = [each for each in pieces if each != "^"]
    if (start := next((i for i, each in enumerate(pieces) if each[0] == "("), None)) is not None:
        end = _closing(pieces, start)
        if pieces[end + 1 :] not in ([], ["$"]):
            return []
        ways = _alternatives(pieces[start + 1 : end])
        return [
            each for way in ways for each in _complement(pieces[:start] + way + pieces[end + 1 :])
        ]
    anywhere = pieces[:2] == [".", "*"]
    to_end = pieces[-1:] == ["$"]
    atoms = pieces[2 * anywhere : len(pieces) - to_end]
    repeat = atoms.pop() if len(atoms) == 2 and atoms[1] in "*+" else ""
    if not atoms or any(each in tuple(".*+?$|") or each[0] == "{" for each in atoms):
        return []
    first = _outside(atoms[0])
    if repeat and to_end and not anywhere:
        return [first]
    if repeat == "*":
        return []
    if not anywhere:
        tail = f"(?:{_ANY}+)" if to_end else None
        for atom in reversed(atoms):
            tail = f"(?:{_outside(atom)}{_ANY}*" + (f"|{atom}{tail})?" if tail else ")?")
        return [f"^{tail}$"]
    if len(atoms) == 1:
        return [f"^(?:{_ANY}*{first})?$" if to_end else f"^{first}*$"]
    if len(atoms) == 2 and not to_end:
        run = atoms[0] + "+" * (atoms[0] != atoms[1])
        return [f"^(?:{first}|{run}{_outside(*atoms)})*(?:{run})?$"]
    return []


def _outside(*atoms: str) -> str:
    """The characters that none of these match. A class may hold another in Rust's regexes."""
    return f"[^{''.join(each if len(each) > 1 else re.escape(each) for each in atoms)}]"
