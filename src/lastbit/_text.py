"""Text that is safe to write to a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a terminal shows and never obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
