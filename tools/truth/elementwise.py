"""The elementwise functions of `jax.numpy`, `jax.nn` and `jax.scipy.special`."""

from typing import Any

import numpy as np
from tools.truth.cases import briefly, cases, grid, inverse, mp

SMALL = [1e-300, 1e-30, 1e-9, 0.3]
POSITIVE = [*SMALL, 1.0, 1.0000001, 2.5, 30.0, 200.0, 800.0, 1e5, 1e22, 1e300]
REAL = [0.0, *POSITIVE, *(-x for x in POSITIVE)]
UNIT = [*SMALL, 0.5, 0.5000001, 0.9, 0.9999999, 1 - 1e-15]
MODEST = [1e-30, 1e-5, 0.3, 1.0, 2.5, 11.0, 40.0, 300.0]
SIGNED = [*MODEST, *(-x for x in MODEST)]
FEW = [-1e200, -700.5, -2.5, -1e-9, 1e-200, 0.3, 1.0000001, 17.0, 1e30]
COMPLEX = [0.3 + 0.4j, -2 + 1e-9j, 1e-20 + 1e-20j, 1 + 1e-8j, -800 + 1j, 800 + 1j, 3 + 1e4j]
SHAPES = [1e-3, 0.5, 3.0, 200.0]


def on(*points: Any) -> list[tuple[Any, ...]]:
    return grid(x for some in points for x in some)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + mp.exp(-x))


def softplus(x: Any) -> Any:
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def erfc(x: Any) -> Any:
    """mpmath's fails for huge arguments."""
    return mp.erfc(x) if abs(x) < 1e6 else 2 if x < 0 else mp.exp(-x * x) / x / mp.sqrt(mp.pi)


def ndtr(x: Any) -> Any:
    return erfc(-x / mp.sqrt(2)) / 2


def log_ndtr(x: Any) -> Any:
    return mp.log(ndtr(x)) if x < 0 else mp.log1p(-ndtr(-x))


def ndtri(p: Any) -> Any:
    return mp.sqrt(2) * mp.erfinv(2 * p - 1) if p > 1e-9 else briefly(inverse)(ndtr, p, -1e5, 0)


def gammainc(a: Any, x: Any) -> Any:
    return mp.gammainc(a, 0, x, regularized=True) if x < a else 1 - gammaincc(a, x)


def gammaincc(a: Any, x: Any) -> Any:
    return mp.gammainc(a, x, regularized=True) if x >= a else 1 - gammainc(a, x)


def betainc(a: Any, b: Any, x: Any) -> Any:
    return mp.betainc(a, b, 0, x, regularized=True)


def _fmod(x: Any, y: Any) -> Any:
    return x - y * int(x / y)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


def _elu(x: Any, alpha: Any = 1) -> Any:
    return x if x > 0 else alpha * mp.expm1(x)


def _gelu(x: Any) -> Any:
    return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def _selu(x: Any) -> Any:
    alpha = mp.mpf("1.6732632423543772848170429916717")
    return mp.mpf("1.0507009873554804934193349852946") * _elu(x, alpha)


def _mantissa(x: Any) -> Any:
    return mp.frexp(x)[0]


_BOTH, _PAIRS = on(REAL, COMPLEX), grid(FEW, FEW)
_INSIDE = on(UNIT, [-x for x in UNIT], COMPLEX)
_FAIR = [pair for pair in _PAIRS if abs(pair[0] / pair[1]) < 1e40]
_POWERS = grid([1e-200, 0.3, 1.0000001, 17.0, 1e30], [-700.5, -1.0, 1e-9, 0.5, 3.0, 1e7])
NUMPY = cases("numpy", [
    ("abs absolute", abs, _BOTH),
    ("fabs", abs, on(REAL)),
    ("angle", mp.arg, on(COMPLEX)),
    ("acos arccos", mp.acos, _INSIDE),
    ("asin arcsin", mp.asin, _INSIDE),
    ("atanh arctanh", mp.atanh, _INSIDE),
    ("acosh arccosh", mp.acosh, on(POSITIVE[4:], COMPLEX)),
    ("asinh arcsinh", mp.asinh, _BOTH),
    ("atan arctan", mp.atan, _BOTH),
    *((name, getattr(mp, name), _BOTH) for name in "sin cos tan sinh cosh tanh exp expm1".split()),
    ("exp2", lambda x: mp.exp(x * mp.ln2), _BOTH),
    ("log", mp.log, on(POSITIVE, COMPLEX)),
    ("log2", lambda x: mp.log(x, 2), on(POSITIVE, COMPLEX)),
    ("log10", mp.log10, on(POSITIVE, COMPLEX)),
    ("log1p", mp.log1p, on(POSITIVE, [-x for x in UNIT[:-2]], COMPLEX)),
    ("sqrt", mp.sqrt, on(POSITIVE, COMPLEX)),
    ("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), on(REAL)),
    ("square", lambda x: x * x, _BOTH),
    ("reciprocal", lambda x: 1 / x, on(REAL[1:], COMPLEX)),
    ("sign", mp.sign, _BOTH),
    ("deg2rad radians", mp.radians, on(REAL)),
    ("rad2deg degrees", mp.degrees, on(REAL)),
    ("sinc", mp.sincpi, on(REAL)),
    ("i0", briefly(lambda x: mp.besseli(0, x)), on(SIGNED, [800.0])),
    ("floor", mp.floor, on(REAL)),
    ("ceil", mp.ceil, on(REAL)),
    ("trunc", lambda x: mp.mpf(int(x)), on(REAL)),
    ("rint", mp.nint, on(REAL)),
    ("round around", lambda x: mp.nint(100 * x) / 100, on(SIGNED), lambda f, x: f(x, 2)),
    ("modf", lambda x: (x - int(x), mp.mpf(int(x))), on(REAL)),
    ("frexp", _mantissa, on(REAL), lambda f, x: f(x)[0]),
    ("ldexp", lambda x: x / 2**100, on(REAL), lambda f, x: f(x, -100)),
    ("add", lambda x, y: x + y, _PAIRS),
    ("subtract", lambda x, y: x - y, _PAIRS),
    ("multiply", lambda x, y: x * y, _PAIRS + grid(COMPLEX, COMPLEX[:2])),
    ("divide true_divide", lambda x, y: x / y, _PAIRS + grid(COMPLEX, COMPLEX[:2])),
    ("floor_divide", lambda x, y: mp.floor(x / y), _FAIR),
    ("mod remainder", lambda x, y: x - y * mp.floor(x / y), _FAIR),
    ("divmod", lambda x, y: (mp.floor(x / y), x - y * mp.floor(x / y)), _FAIR),
    ("fmod", _fmod, _FAIR),
    ("pow power float_power", mp.power, _POWERS),
    ("hypot", mp.hypot, _PAIRS),
    ("atan2 arctan2", mp.atan2, _PAIRS),
    ("logaddexp", lambda x, y: max(x, y) + softplus(-abs(x - y)), _PAIRS),
    ("logaddexp2", lambda x, y: max(x, y) + softplus(-abs(x - y) * mp.ln2) / mp.ln2, _PAIRS),
])  # fmt: skip
NN = cases("nn", [
    ("sigmoid", sigmoid, on(REAL)),
    ("tanh", mp.tanh, on(REAL)),
    ("softplus", softplus, on(REAL)),
    ("log_sigmoid", lambda x: -softplus(-x), on(REAL)),
    ("silu swish", lambda x: x * sigmoid(x), on(REAL)),
    ("mish", lambda x: x * mp.tanh(softplus(x)), on(REAL)),
    ("elu celu", _elu, on(REAL)),
    ("selu", _selu, on(REAL)),
    ("gelu", _gelu, on(REAL)),
    ("gelu", lambda x: x * ndtr(x), on(REAL), lambda f, x: f(x, approximate=False)),
    ("leaky_relu", lambda x: max(x, 0.01 * x), on(REAL)),
    ("hard_sigmoid", lambda x: _clip(x + 3, 0, mp.mpf(6)) / 6, on(REAL)),
    ("hard_silu hard_swish", lambda x: x * _clip(x + 3, 0, 6) / 6, on(REAL)),
    ("soft_sign", lambda x: x / (1 + abs(x)), on(REAL)),
    ("sparse_plus", lambda x: 0 if x <= -1 else x if x >= 1 else (x + 1) ** 2 / 4, on(REAL)),
    ("sparse_sigmoid", lambda x: _clip(x + 1, 0, 2) / 2, on(REAL)),
    ("squareplus", lambda x: mp.exp(mp.asinh(x / 2)), on(REAL)),
    ("log1mexp", lambda x: mp.log1p(-mp.exp(-x)), on(POSITIVE)),
])  # fmt: skip
_GAMMAS = on(POSITIVE[:-2], [1.4616321, 2.0000002, -0.5, -2.457, -30.5, -200.5])
_LOGS = grid([1e-200, 0.3, 1.0000001, 17.0], [1e-30, 0.3000001, 1.0, 1e30])
_INCOMPLETE = grid(SHAPES, [1e-30, 0.4, 3.0, 210.0, 900.0])
_CHANCES = grid(SHAPES[1:], [1e-9, 0.3, 0.999])
_POWERS = grid(MODEST, [-2.0, 1e-9, 0.5])
SPECIAL = cases("scipy.special", [(names, briefly(oracle), *rest) for names, oracle, *rest in [
    ("erf", lambda x: mp.erf(_clip(x, -99, 99)), on(REAL)),
    ("erfc", erfc, on(REAL)),
    ("erfcx", lambda x: mp.exp(x * x) * erfc(x), on(SIGNED, [1e5])),
    ("erfinv", mp.erfinv, on(UNIT, [-0.3])),
    ("erfcinv", lambda p: -ndtri(p / 2) / mp.sqrt(2), on(UNIT)),
    ("ndtr", ndtr, on(REAL, [-9.0, -37.0])),
    ("log_ndtr", log_ndtr, on(REAL, [9.0, -9.0, -37.0])),
    ("ndtri", ndtri, on(UNIT)),
    ("ndtri_exp", lambda x: ndtri(mp.exp(x)), on([-0.1, -3.0, -900.0])),
    ("dawsn", lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), on(SIGNED)),
    ("wofz", lambda z: mp.exp(-z * z) * mp.erfc(-1j * z), on(COMPLEX[:4])),
    ("fresnel", lambda x: (mp.fresnels(x), mp.fresnelc(x)), on(MODEST)),
    ("owens_t", lambda h, a: mp.quad(lambda x: mp.exp(-h * h * (1 + x * x) / 2) / (1 + x * x),
                                     [0, a]) / 2 / mp.pi, grid([0.3, 5.0], [0.5, 2.0])),
    ("gamma", mp.gamma, _GAMMAS + on(COMPLEX[:1])),
    ("gammaln", lambda x: mp.log(abs(mp.gamma(x))), _GAMMAS),
    ("loggamma", mp.loggamma, on(POSITIVE, COMPLEX[:2])),
    ("gammasgn", lambda x: mp.sign(mp.gamma(x)), _GAMMAS),
    ("factorial", mp.factorial, on(MODEST)),
    ("digamma", mp.digamma, _GAMMAS),
    ("polygamma", lambda x: mp.psi(2, x), on(MODEST), lambda f, x: f(2, x)),
    ("multigammaln", lambda x: mp.log(mp.pi) * 1.5 + sum(mp.loggamma(x - i / 2) for i in range(3)),
     on(MODEST[4:]), lambda f, x: f(x, 3)),
    ("zeta", mp.workprec(1200)(mp.zeta), grid([1.0000001, 2.5, 40.0], [1e-3, 1.0, 300.0])),
    ("beta", mp.beta, grid(MODEST[1:], [*SHAPES, 1e7])),
    ("betaln", lambda a, b: mp.log(mp.beta(a, b)), grid(MODEST[1:], [*SHAPES, 1e7])),
    ("poch", mp.rf, grid(MODEST[1:], SHAPES)),
    ("comb", mp.binomial, grid([40.0, 300.0, 1e6], [1.0, 7.0, 20.0])),
    ("gammainc", gammainc, _INCOMPLETE),
    ("gammaincc", gammaincc, _INCOMPLETE),
    ("gammaincinv", lambda a, p: inverse(lambda x: gammainc(a, x), p, 0, 1e4), _CHANCES),
    ("gammainccinv", lambda a, p: inverse(lambda x: gammaincc(a, x), p, 0, 1e4), _CHANCES),
    ("betainc", betainc, grid(SHAPES, SHAPES[1:], [1e-9, 0.5, 0.999])),
    ("betaincinv", lambda a, b, p: inverse(lambda x: betainc(a, b, x), p, 0, 1),
     grid([0.5, 3.0], [2.0], [1e-9, 0.3])),
    ("expit", sigmoid, on(REAL)),
    ("logit", lambda p: mp.log(p / (1 - p)) if p < 1 else mp.inf, on(UNIT)),
    ("cosm1", lambda x: -2 * mp.sin(x / 2) ** 2, on(REAL)),
    ("entr", lambda x: -x * mp.log(x), on(POSITIVE)),
    ("xlogy", lambda x, y: x * mp.log(y), _LOGS),
    ("xlog1py", lambda x, y: x * mp.log1p(y), _LOGS),
    ("rel_entr", lambda x, y: x * mp.log(x / y), _LOGS),
    ("kl_div", lambda x, y: x * mp.log(x / y) - x + y, _LOGS),
    ("boxcox", lambda x, k: mp.expm1(k * mp.log(x)) / k, _POWERS),
    ("boxcox1p", lambda x, k: mp.expm1(k * mp.log1p(x)) / k, _POWERS),
    ("i0", lambda x: mp.besseli(0, x), on(SIGNED, [800.0])),
    ("i1", lambda x: mp.besseli(1, x), on(SIGNED, [800.0])),
    ("i0e", lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), on(SIGNED, [1e22])),
    ("i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), on(SIGNED, [1e22])),
    *((name, lambda x, bessel=bessel: bessel(2, x), on(MODEST[1:]), lambda f, x: f(2, x))
      for name, bessel in {"jn": mp.besselj, "yn": mp.bessely, "iv": mp.besseli,
                           "kn": mp.besselk, "expn": mp.expint}.items()),
    ("exp1", mp.e1, on(MODEST[1:6])),
    ("expi", mp.ei, on(MODEST[1:6])),
    ("sici", lambda x: (mp.si(x), mp.ci(x)), on(MODEST)),
    ("spence", lambda x: mp.re(mp.polylog(2, 1 - x)), on(MODEST)),
    ("hyp1f1", mp.hyp1f1, grid([0.5], [2.5], [-20.0, 0.3, 150.0])),
    ("hyp2f1", mp.hyp2f1, grid([0.5], [1.5], [3.25], [-0.5, 0.3, 0.95])),
    ("sph_harm_y", lambda t, p: mp.spherharm(3, 1, t, p), grid([1e-3, 1.1], [0.4]),
     lambda f, t, p: f(np.array([3]), np.array([1]), t[None], p[None], n_max=3)),
    ("bernoulli", lambda x: [x * mp.bernoulli(n) for n in range(7)], on([1.0]),
     lambda f, x: x * f(6)),
]])  # fmt: skip
