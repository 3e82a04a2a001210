"""Text that is safe to write to a terminal."""


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a terminal shows and never obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
