"""The distributions of `jax.scipy.stats`, each from its density and its two tails."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tools.truth.cases import Case, briefly, cases, each, grid, inverse, mp
from tools.truth.elementwise import betainc, gammainc, gammaincc, ndtr, sigmoid

_LINE = [-800.0, -40.0, -9.0, -1e-9, 0.5, 3.0, 9.0, 40.0, 800.0]
_HALF, _UNIT = [1e-30, 0.4, 3.0, 50.0, 900.0], [1e-30, 0.3, 0.9999]
_CHANCES, _COUNTS = [1e-30, 1e-9, 0.3, 0.9999], [0.0, 3.0, 40.0]


def _normal(x: Any) -> Any:
    return mp.exp(-x * x / 2) / mp.sqrt(2 * mp.pi)


def _gamma(x: Any, a: Any) -> Any:
    return x ** (a - 1) * mp.exp(-x) / mp.gamma(a)


def _mass(a: Any, b: Any) -> Any:
    return ndtr(-a) - ndtr(-b)


def _gennorm_tail(x: Any, beta: Any) -> Any:
    half = gammaincc(1 / beta, abs(x) ** beta) / 2
    return half if x < 0 else 1 - half


# The arguments, the shape parameters, the density, the lower tail and the upper one.
_DISTRIBUTIONS: dict[str, tuple[Any, ...]] = {
    "norm": (_LINE, [()], _normal, ndtr, lambda x: ndtr(-x)),
    "cauchy": ([*_LINE, -1e20, 1e20], [()], lambda x: 1 / mp.pi / (1 + x * x),
               lambda x: mp.atan2(1, -x) / mp.pi, lambda x: mp.atan2(1, x) / mp.pi),
    "laplace": (_LINE, [()], lambda x: mp.exp(-abs(x)) / 2,
                lambda x: mp.exp(x) / 2 if x < 0 else 1 - mp.exp(-x) / 2),
    "logistic": (_LINE, [()], lambda x: sigmoid(x) * sigmoid(-x), sigmoid, lambda x: sigmoid(-x)),
    "gumbel_r": (_LINE[1:], [()], lambda x: mp.exp(-x - mp.exp(-x)), lambda x: mp.exp(-mp.exp(-x)),
                 lambda x: -mp.expm1(-mp.exp(-x))),
    "gumbel_l": (_LINE[:-1], [()], lambda x: mp.exp(x - mp.exp(x)), lambda x: -mp.expm1(-mp.exp(x)),
                 lambda x: mp.exp(-mp.exp(x))),
    "t": (_LINE, [(2.5,), (1e4,)], lambda x, n: (1 + x * x / n) ** (-(n + 1) / 2)
          / mp.sqrt(n) / mp.beta(0.5, n / 2)),
    "gennorm": (_LINE, [(0.7,), (2.0,)],
                lambda x, b: b * mp.exp(-abs(x) ** b) / 2 / mp.gamma(1 / b),
                _gennorm_tail),
    "expon": (_HALF, [()], lambda x: mp.exp(-x), lambda x: -mp.expm1(-x), lambda x: mp.exp(-x)),
    "gamma": (_HALF, [(0.3,), (45.0,)], _gamma, lambda x, a: gammainc(a, x),
              lambda x, a: gammaincc(a, x)),
    "chi2": (_HALF, [(1.0,), (45.0,)], lambda x, n: _gamma(x / 2, n / 2) / 2,
             lambda x, n: gammainc(n / 2, x / 2), lambda x, n: gammaincc(n / 2, x / 2)),
    "pareto": ([1.0000001, 3.0, 1e20], [(0.5,), (30.0,)], lambda x, b: b / x ** (b + 1),
               lambda x, b: 1 - x**-b, lambda x, b: x**-b),
    "beta": (_UNIT, [(0.5, 2.0), (40.0, 300.0)],
             lambda x, a, b: x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b),
             lambda x, a, b: betainc(a, b, x), lambda x, a, b: betainc(b, a, 1 - x)),
    "uniform": (_UNIT, [()], lambda x: mp.mpf(1), lambda x: x, lambda x: 1 - x),
    "truncnorm": ([8.0001, 8.5, 8.9999], [(-1.0, 9.0), (8.0, 9.0)],
                  lambda x, a, b: _normal(x) / _mass(a, b),
                  lambda x, a, b: _mass(a, x) / _mass(a, b),
                  lambda x, a, b: _mass(x, b) / _mass(a, b)),
    "vonmises": ([1e-9, 0.5, 3.0], [(0.5,), (900.0,)],
                 lambda x, k: mp.exp(k * mp.cos(x)) / 2 / mp.pi / mp.besseli(0, k)),
    "wrapcauchy": ([1e-9, 0.5, 6.0], [(0.5,), (0.9999,)],
                   lambda x, c: (1 - c * c) / 2 / mp.pi / (1 + c * c - 2 * c * mp.cos(x))),
    "bernoulli": ([0.0, 1.0], [(1e-20,), (0.3,)], lambda k, p: p if k else 1 - p,
                  lambda k, p: mp.mpf(1) if k else 1 - p),
    "binom": (_COUNTS, [(40.0, 0.3), (1e6, 1e-5)],
              lambda k, n, p: mp.binomial(n, k) * p**k * (1 - p) ** (n - k)),
    "betabinom": (_COUNTS, [(40.0, 0.3, 2.0), (1e4, 50.0, 1e4)],
                  lambda k, n, a, b: mp.binomial(n, k) * mp.beta(k + a, n - k + b) / mp.beta(a, b)),
    "nbinom": (_COUNTS, [(4.0, 0.3), (1e4, 0.999)],
               lambda k, n, p: mp.binomial(k + n - 1, k) * p**n * (1 - p) ** k),
    "geom": ([1.0, 40.0, 1e6], [(1e-9,), (0.3,)], lambda k, p: p * (1 - p) ** (k - 1)),
    "poisson": (_COUNTS, [(1e-9,), (3.5,), (900.0,)], lambda k, m: _gamma(m, k + 1),
                lambda k, m: gammaincc(k + 1, m)),
}  # fmt: skip
_SUPPORTS = {
    "norm": (-50, 50), "cauchy": (-1e40, 1e40), "logistic": (-99, 99), "gumbel_r": (-9, 99),
    "gumbel_l": (-99, 9), "expon": (0, 99), "pareto": (1, 1e99), "uniform": (0, 1),
}  # fmt: skip


def _methods(name: str, xs: Sequence[float], shapes: Any, *formulas: Any) -> Iterator[Case]:
    def logarithm(fun: Callable[..., Any], rest: Any) -> Callable[..., Any]:
        return lambda *xs: mp.log1p(-rest(*xs)) if rest and fun(*xs) > 0.5 else mp.log(fun(*xs))

    def quantile(tail: Callable[..., Any]) -> Callable[..., Any]:
        return briefly(lambda p, *s: inverse(lambda x: tail(x, *s), p, *_SUPPORTS.get(name, s)))

    points, chances = ([(x, *s) for x, s in grid(some, shapes)] for some in (xs, _CHANCES))
    density, lower, upper = (*formulas, None, None)[:3]
    methods = [("pdf pmf", density, None), ("cdf", lower, upper), ("sf", upper, lower)]
    for names, fun, rest in methods:
        for method in names.split() if fun else ():
            yield Case(f"scipy.stats.{name}.{method}", fun, points)
            yield Case(f"scipy.stats.{name}.log{method}", logarithm(fun, rest), points)
    if upper:
        yield Case(f"scipy.stats.{name}.ppf", quantile(lower), chances)
        yield Case(f"scipy.stats.{name}.isf", quantile(upper), chances)


def _dirichlet(x: Any, alpha: Any) -> Any:
    return np.prod(x ** (alpha - 1) / each(mp.gamma)(alpha)) * mp.gamma(alpha.sum())


def _multinomial(p: Any) -> Any:
    return mp.factorial(43) / mp.factorial(40) / 2 * np.prod(p ** np.array([1, 2, 40]))


def _multivariate_normal(x: Any, mean: Any, cov: Any) -> Any:
    gap, cov = mp.matrix(x - mean), mp.matrix(cov)
    return mp.exp(-(gap.T * cov**-1 * gap)[0] / 2) / 2 / mp.pi / mp.sqrt(mp.det(cov))


def _poisson_entropy(mean: Any) -> Any:
    masses = [_gamma(mean, k + 1) for k in range(999)]
    return -sum(mass * mp.log(mass) for mass in masses)


def _counted(function: Any, p: Any) -> Any:
    return function(np.array([1, 2, 40]), 43, p)


_SIMPLEX = [([0.25, 0.25, 0.5], alpha) for alpha in ([0.5, 2.0, 3.0], [1e4, 1e4, 2e4])]
_CLOUDS = [([x, -1.0], [0.5, 0.1], [[1, c], [c, 1]]) for x, c in grid([0.3, 60.0], [0.2, 0.99999])]
_SHARES = [([0.25, 0.25, 0.5],)]
STATS = [
    *(case for name, row in _DISTRIBUTIONS.items() for case in _methods(name, *row)),
    *cases("scipy.stats", [
        ("dirichlet.pdf", _dirichlet, _SIMPLEX),
        ("dirichlet.logpdf", lambda *xs: mp.log(_dirichlet(*xs)), _SIMPLEX),
        ("multinomial.pmf", _multinomial, _SHARES, _counted),
        ("multinomial.logpmf", lambda p: mp.log(_multinomial(p)), _SHARES, _counted),
        ("multivariate_normal.pdf", _multivariate_normal, _CLOUDS),
        ("multivariate_normal.logpdf", lambda *xs: mp.log(_multivariate_normal(*xs)), _CLOUDS),
        ("poisson.entropy", briefly(_poisson_entropy), grid([0.5, 30.0, 300.0])),
    ]),
]  # fmt: skip
