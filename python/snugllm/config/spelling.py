"""Suggestions for misspelt names."""

from collections.abc import Iterable


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space; empty if nothing is close."""
    import difflib

    by_folded = {each.lower(): each for each in known}
    close = difflib.get_close_matches(str(name)[:100].lower(), by_folded, n=1, cutoff=0.6)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
