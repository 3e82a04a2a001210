"""The functions that combine elements. NumPy computes most of the truths, on mpmath's numbers."""

from typing import Any

import numpy as np
from tools.truth.cases import cases, each, grid, mp
from tools.truth.elementwise import sigmoid

_RANDOM = np.random.default_rng(0)
_NOISE = _RANDOM.normal(size=(3, 8))
# Ordinary; nearly equal; of many sizes, which cancel; and with products outside float64's range.
VECTORS = [
    _NOISE[0],
    1e4 + _NOISE[1] / 100,
    np.array([1e30, 3.0, -1e30, 1e-20, 2e-9, 7e15, 0.1, -7e15]),
    _NOISE[2] * np.array([1e-200, 1e-200, 1, 1, 1, 1, 1e200, 1e200]),
]
ONE, TWO = grid(VECTORS), [*zip(VECTORS, VECTORS[1:], strict=False), (VECTORS[2], np.ones(8))]
_LOGITS = grid([_NOISE[0], 1e4 + _NOISE[1], 300 * _NOISE[2], np.array([0] + [-45.0] * 7)])
_BLOCKS = [(x.reshape(2, 4), y.reshape(4, 2)) for x, y in TWO]
_TRIPLES = [(x[:3], y[:3]) for x, y in TWO]
exp, log, sqrt = each(mp.exp), each(mp.log), each(mp.sqrt)


def variance(x: Any) -> Any:
    return ((x - x.mean()) ** 2).mean()


def _covariances(x: Any, y: Any) -> Any:
    centred = np.array([x - x.mean(), y - y.mean()])
    return centred @ centred.T / (len(x) - 1)


def _correlations(x: Any, y: Any) -> Any:
    covariances = _covariances(x, y)
    return covariances / sqrt(np.outer(np.diag(covariances), np.diag(covariances)))


def _quantile(x: Any, share: float) -> Any:
    place, x = share * (len(x) - 1), sorted(x)
    return x[int(place)] + (x[int(place) + 1] - x[int(place)]) * (place % 1)


def _steps(low: Any, high: Any) -> Any:
    return np.array(mp.linspace(low, high, 7))


def _cosines(*weights: str) -> Any:
    def window(x: Any) -> Any:
        terms = [(k, mp.mpf(weight)) for k, weight in enumerate(weights)]
        return [x * sum(w * mp.cospi(mp.mpf(k * n) / 3) for k, w in terms) for n in range(1, 6)]

    return window


def _windowed(function: Any, x: Any) -> Any:
    return x * function(7)[1:-1]


def _kaiser(beta: Any) -> Any:
    return [mp.besseli(0, beta * mp.sqrt(1 - x * x)) / mp.besseli(0, beta) for x in _steps(-1, 1)]


def _polynomial(roots: Any) -> Any:
    return np.convolve([1, -roots[0]], _polynomial(roots[1:])) if len(roots) else [1]


def _line(x: Any, y: Any) -> Any:
    slope = _covariances(x, y)[0, 1] / _covariances(x, y)[0, 0]
    return [slope, y.mean() - slope * x.mean()]


def _unwrapped(x: Any) -> Any:
    steps = [step - 2 * mp.pi * mp.nint(step / 2 / mp.pi) for step in np.diff(x)]
    return np.cumsum([x[0], *steps])


def softmax(x: Any) -> Any:
    return exp(x) / exp(x).sum()


def _log_softmax(x: Any) -> Any:
    return [-mp.log1p(exp(np.delete(x, i) - x[i]).sum()) for i in range(len(x))]


def _attention(x: Any) -> Any:
    return np.array([softmax(row) for row in x @ x.T / mp.sqrt(3)]) @ x


def _quotient(x: Any) -> Any:
    return [x[0] / x[3], (x[1] - x[0] / x[3] * x[4]) / x[3]]


NUMPY = cases("numpy", [
    ("sum nansum", np.sum, ONE),
    ("prod nanprod", np.prod, ONE),
    ("cumsum nancumsum cumulative_sum", np.cumsum, ONE),
    ("cumprod nancumprod cumulative_prod", np.cumprod, ONE),
    ("mean nanmean average", np.mean, ONE),
    ("var nanvar", variance, ONE),
    ("std nanstd", lambda x: mp.sqrt(variance(x)), ONE),
    ("median nanmedian", lambda x: _quantile(x, 0.5), ONE),
    ("quantile nanquantile", lambda x: _quantile(x, 0.25), ONE, lambda f, x: f(x, 0.25)),
    ("percentile nanpercentile", lambda x: _quantile(x, 0.25), ONE, lambda f, x: f(x, 25)),
    ("ptp", lambda x: max(x) - min(x), ONE),
    ("diff ediff1d", np.diff, ONE),
    ("gradient", lambda x: [x[1] - x[0], *(x[2:] - x[:-2]) / 2, x[-1] - x[-2]], ONE),
    ("trapezoid", lambda x: (x[1:] + x[:-1]).sum() / 2, ONE),
    ("unwrap", _unwrapped, grid([_NOISE[0] * 5, _NOISE[1] * 1e4])),
    ("trace linalg.trace", lambda x: x[0] + x[5], ONE, lambda f, x: f(x.reshape(2, 4))),
    ("vander", lambda x: np.transpose([x * x, x, x**0]), ONE, lambda f, x: f(x, 3)),
    ("bincount", lambda x: [x[:4].sum(), x[4:].sum()], ONE,
     lambda f, x: f(np.arange(8) // 4, x, length=2)),
    ("dot vdot inner vecdot linalg.vecdot", np.dot, TWO),
    ("einsum", np.dot, TWO, lambda f, x, y: f("i,i", x, y)),
    ("tensordot linalg.tensordot", np.dot, _BLOCKS, lambda f, x, y: f(x, y, axes=1)),
    ("matmul linalg.matmul", np.dot, _BLOCKS),
    ("linalg.multi_dot", lambda x, y: x @ y @ x, _BLOCKS, lambda f, x, y: f([x, y, x])),
    ("matvec", np.dot, [(x, y[:, 0]) for x, y in _BLOCKS]),
    ("vecmat", np.dot, [(x[0], y) for x, y in _BLOCKS]),
    ("outer kron linalg.outer", np.outer, TWO),
    ("cross linalg.cross", lambda x, y: np.roll(x * np.roll(y, -1) - y * np.roll(x, -1), -1),
     _TRIPLES),
    ("convolve polymul", np.convolve, TWO),
    ("correlate", np.dot, TWO),
    ("cov", _covariances, TWO),
    ("corrcoef", _correlations, TWO[:3]),
    ("polyadd", np.add, TWO),
    ("polysub", np.subtract, TWO),
    ("polyder", lambda p: p[:-1] * np.arange(7, 0, -1), ONE),
    ("polyint", lambda p: [*p / np.arange(8, 0, -1), 0], ONE),
    ("polydiv", _quotient, ONE, lambda f, x: f(x[:3], x[3:5])[0]),
    ("poly", _polynomial, ONE),
    ("polyval", lambda p, x: mp.polyval(list(p), x),
     grid([np.poly([1.0] * 7)], [0.3, 1.001, 1e60])),
    ("polyfit", _line, [(_NOISE[0], VECTORS[1]), (30 + _NOISE[0], _NOISE[1])],
     lambda f, x, y: f(x, y, 1)),
    ("roots", lambda p: sorted(map(mp.re, mp.polyroots(list(p), 999, extraprec=999))),
     grid([np.poly([0.3, -2, 5]), np.poly([1, 1.01, 1.02]), np.poly([1e-9, 1, 1e9])]),
     lambda f, p: f(p, strip_zeros=False).real.sort()),
    ("interp", lambda x, y: y[0] + (y[1] - y[0]) * x / 3,
     grid([1e-9, 1.0], [[1e-20, 7.0], [-1, 2.0]]),
     lambda f, x, y: f(x, np.array([0, 3], x.dtype), y)),
    ("linspace", _steps, [(0.1, 7.0), (-1e4, 1e4 + 1)], lambda f, *ends: f(*ends, 7)),
    ("logspace", lambda *ends: 10 ** _steps(*ends), [(0.1, 7.0), (-30.0, 30.0)],
     lambda f, *ends: f(*ends, 7)),
    ("geomspace", lambda *ends: exp(_steps(*log(ends))), [(0.1, 7.0), (1e-30, 1e30)],
     lambda f, *ends: f(*ends, 7)),
    ("hanning", _cosines("0.5", "-0.5"), [(1.0,)], _windowed),
    ("hamming", _cosines("0.54", "-0.46"), [(1.0,)], _windowed),
    ("blackman", _cosines("0.42", "-0.5", "0.08"), [(1.0,)], _windowed),
    ("bartlett", lambda x: x - abs(_steps(-1, 1)[1:-1]), [(1.0,)], _windowed),
    ("kaiser", _kaiser, grid([0.5, 14.0]), lambda f, beta: f(7, beta)),
])  # fmt: skip
NN = cases("nn", [
    ("softmax", softmax, _LOGITS),
    ("log_softmax", _log_softmax, _LOGITS),
    ("logsumexp", lambda x: mp.log(exp(x).sum()), _LOGITS),
    ("logmeanexp", lambda x: mp.log(exp(x).mean()), _LOGITS),
    ("glu", lambda x: x[:4] * each(sigmoid)(x[4:]), _LOGITS),
    ("standardize", lambda x: (x - x.mean()) / mp.sqrt(variance(x) + 2.0**-17), ONE,
     lambda f, x: f(x, epsilon=2.0**-17)),
    ("dot_product_attention", _attention, grid([_NOISE.T, 30 * _NOISE.T]),
     lambda f, x: f(*[x[:, None]] * 3)),
])  # fmt: skip
SPECIAL = cases("scipy.special", [
    ("softmax", softmax, _LOGITS),
    ("log_softmax", _log_softmax, _LOGITS),
    ("logsumexp", lambda x: mp.log(exp(x).sum()), _LOGITS),
])  # fmt: skip
STATS = cases("scipy.stats", [("sem", lambda x: mp.sqrt(variance(x) / 7), ONE)])
