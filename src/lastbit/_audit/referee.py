"""The reference of a call: checked at its own width, and widened until it settles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._audit.experiment import Subject, compiled
from lastbit._audit.leaves import distance, identical, largest, reference_terms, sizes_of
from lastbit._audit.perturbed import AMPLITUDE, Perturbed, fingerprint, nudge
from lastbit._audit.shaken import Shaken, shake_alone
from lastbit._formats import FLOAT64, precision, real_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._transforms.reference import words_needed
from lastbit._words import Words

WIDTH_NAMES = {1: "float64", 2: "float64 pairs", 4: "four float64 words"}

# The perturbed run moves some 300 times as far as rounding does; this leaves a margin of 5.
_EXAGGERATION = AMPLITUDE / 8
_SPARE_BITS = 4  # by which the reference must outdo the result's dtype


@dataclass(frozen=True)
class Result:
    """One leaf of the function's result. A `DoubleDouble` is several outputs of the jaxpr."""

    path: str
    dtype: Any
    words: int


@dataclass(frozen=True)
class Truth:
    """For each result, the reference of each of its words, and an estimate of its largest error."""

    words: int
    references: list[list[Any]]
    noise: list[float]
    doubt: str
    narrower: "Truth | None" = None  # the attempt before


class Referee:
    def __init__(self, subject: Subject, results: Sequence[Result]) -> None:
        self._subject, self._results = subject, results
        self.least_words = words_needed(subject.jaxpr)
        self._programs: dict[int, Callable[..., Any]] = {}

    def run(
        self, words: int, arrays: Sequence[Any], perturbed: bool = False, move_inputs: bool = False
    ) -> list[list[Any]]:
        """The reference; or perturbed; or for inputs that are off by up to their own rounding."""
        if words not in self._programs:
            self._programs[words] = compiled(lambda *args: self._interpret(words, *args))
        flat = iter(self._programs[words](np.bool_(perturbed), np.bool_(move_inputs), *arrays))
        return [[next(flat) for _ in range(result.words)] for result in self._results]

    def _interpret(self, words: int, perturbed: Any, move_inputs: Any, *arrays: Any) -> Any:
        arithmetic, subject = (Shaken if words == 1 else Perturbed)(words, perturbed), self._subject
        operands = [arithmetic.enter(x) for x in arrays]
        for i in range(len(subject.constants), len(operands)):
            if isinstance(x := operands[i], Words):
                bits = precision(subject.jaxpr.in_avals[i].dtype)
                # A count was never rounded, and the program may need it whole.
                size = jnp.abs(x.head)
                moves = move_inputs & ((size != jnp.round(size)) | (size >= 2.0 ** (bits - 2)))
                if words == 1:
                    operands[i] = shake_alone(x, moves, max(53 - bits, 2))
                else:
                    operands[i] = nudge(x, jnp.where(moves, 2.0**-bits, 0), fingerprint(x))
        return subject.interpret(arithmetic, operands)

    def settle(
        self, arrays: Sequence[Any], elementwise: bool, fits: Callable[[int], bool] = lambda _: True
    ) -> Truth:
        """`fits` says whether there is the memory for so many words."""
        truth = self._attempt(self.least_words, arrays, elementwise)
        while truth.doubt and truth.words < max(WIDTH_NAMES):
            if not fits(2 * truth.words):
                return replace(truth, doubt=f"{truth.doubt} A wider one would pass max_bytes.")
            try:
                truth = replace(self._attempt(2 * truth.words, arrays, elementwise), narrower=truth)
            except UnsupportedPrimitiveError as error:
                reason = str(error).splitlines()[0]
                return replace(truth, doubt=f"{truth.doubt} It cannot be widened: {reason}")
        return truth

    def _attempt(self, words: int, arrays: Sequence[Any], elementwise: bool) -> Truth:
        references, moved = self.run(words, arrays), self.run(words, arrays, perturbed=True)
        floats = [i for i, exact in enumerate(references) if isinstance(exact[0], Words)]
        terms = {i: reference_terms(references[i]) for i in floats}
        sizes = {i: sizes_of(terms[i]) for i in floats}
        overall = max(map(largest, sizes.values()), default=0.0)
        noise, unsettled = [], []
        for i, result in enumerate(self._results):
            if i in terms:
                errors = _movement(terms[i], reference_terms(moved[i]), result.dtype)
                scales = sizes[i] if elementwise else None
                if elementwise and words > self.least_words:  # an element that stays zero is zero
                    scales = np.where(sizes[i] <= errors, largest(sizes[i]), sizes[i])
                settled = _is_settled(result, words, errors, largest(sizes[i]), overall, scales)
            else:
                errors, settled = np.zeros(()), identical(references[i][0], moved[i][0])
            noise.append(largest(errors))
            if not settled:
                unsettled.append(f"result{result.path}")
        doubt = unsettled and (
            f"The reference for {', '.join(unsettled[:3])} still depends on its own rounding or "
            f"range in {WIDTH_NAMES[words]}."
        )
        return Truth(words, references, noise, doubt or "")


def _movement(exact: Any, moved: Any, dtype: Any) -> np.ndarray:
    errors = distance(exact, moved) / _EXAGGERATION
    if np.isfinite(errors).all():
        return errors
    top = float(jnp.finfo(dtype).max)
    both_overflow = (np.abs(moved[0]) >= top) & (np.abs(exact[0]) >= top)
    return np.where(both_overflow & ((moved[0].real > 0) == (exact[0].real > 0)), 0, errors)


def _is_settled(
    result: Result, words: int, errors: np.ndarray, size: float, overall: float, scales: Any
) -> bool:
    bits = result.words * precision(result.dtype) + _SPARE_BITS
    if words == max(WIDTH_NAMES):  # which is all that a result of four float64 words can get
        bits = min(bits, 53 * words - 16)
    info, unit = jnp.finfo(result.dtype), 2.0**-bits
    is_float64 = real_dtype(result.dtype) == FLOAT64
    invisible = float(info.tiny) if is_float64 else float(info.smallest_subnormal) / 4
    error = largest(errors)
    if size <= error:  # zero, as far as this width can tell
        return error <= max(unit * overall * (size < overall), invisible)
    if scales is None:
        return error <= unit * size + invisible
    return bool(np.all(errors <= unit * scales + invisible))
