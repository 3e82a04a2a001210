"""Whether a guard gives the limit that the true result has where the program divides by zero."""

from typing import Any

import numpy as np

from lastbit._audit.faults.inquiry import Inquiry, Results
from lastbit._engine.arrays import anywhere
from lastbit._engine.values import in_float64
from lastbit._interpreter.arithmetic import has_float_dtype

_STEP = 1e-5  # small, yet large enough that float64 survives one cancellation of its square
_AGREE, _DIFFER = 3.0, 2.0  # digits


@anywhere
def _nudged(xp: Any, x: Any, step: Any) -> Any:
    """Each element moves by an amount of its own."""
    sizes = 1.5 + xp.sin(xp.arange(x.size) * (1e5 * step) + 1).reshape(x.shape)
    wide = in_float64(xp, x)
    return wide + step * sizes * xp.where(wide == 0, 1, wide)


def misses_the_limit(inquiry: Inquiry, guarded: Results) -> bool:
    """There is a limit if the true results agree on both sides of the arguments."""
    case, first = inquiry.case, inquiry.first_argument

    def beside(step: float) -> Results | None:
        given = (
            _nudged(x, np.float64(step)) if i >= first and has_float_dtype(x) else x
            for i, x in enumerate(case.arrays)
        )
        results = case.replay(inquiry.exactly(), list(given))
        return results if results and all(map(inquiry.is_finite, results)) else None

    if not (above := beside(_STEP)) or not (below := beside(-0.7 * _STEP)):
        return False
    settled, reached = inquiry.digits(above, below), inquiry.digits(above, guarded)
    return any(settled[i] >= _AGREE and reached[i] < _DIFFER for i in settled)
