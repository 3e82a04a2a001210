"""Multi-word numbers and their kernels."""

from lastbit._words import arithmetic  # gives `Words` its operators
from lastbit._words.container import Format, Words
from lastbit._words.convert import round_to
