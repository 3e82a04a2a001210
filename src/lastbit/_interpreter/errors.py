"""The interpreter's errors."""


class UnsupportedPrimitiveError(NotImplementedError):
    """A primitive cannot be run at the promised precision."""

    __module__ = "lastbit"
