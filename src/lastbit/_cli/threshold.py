"""`--min-digits`."""

import math

from lastbit._text import printable


def shortfall(name: str, digits: float, wanted: float | None, fault: str = "") -> str | None:
    """The line to print if `digits` is too few. A `fault` is a cause that digits do not show."""
    if wanted is None or digits >= wanted:
        return None
    if digits == -math.inf:
        return printable(f"lastbit: the time ran out before the digits of {name} were known.")
    if fault:
        return printable(f"lastbit: {name} fails --min-digits. {fault}")
    shown = math.floor(100 * digits) / 100  # rounding up could reach the threshold
    return printable(f"lastbit: {name} has {shown:.2f} correct digits, fewer than {wanted:g}.")
