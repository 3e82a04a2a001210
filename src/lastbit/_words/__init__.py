"""Multi-word numbers and their kernels."""

from lastbit._words import arithmetic as arithmetic  # gives `Words` its operators
from lastbit._words.container import Format, Words
from lastbit._words.convert import round_to

__all__ = ["Format", "Words", "round_to"]
