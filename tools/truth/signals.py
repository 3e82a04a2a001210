"""Fourier and cosine transforms, and `jax.scipy.signal`."""

from typing import Any

import numpy as np
from tools.truth.arrays import ONE, TWO, VECTORS
from tools.truth.cases import cases, each, grid, mp

_REAL = [*ONE, (np.cos(np.arange(8) * np.pi / 4),), (np.arange(1.0, 9),)]
_PLANES = [(x.reshape(2, 4),) for (x,) in _REAL]
_TILES = [(x.reshape(2, 4), y[:4].reshape(2, 2)) for x, y in TWO]
_HALVES = grid([x[:5] + 1j * x[3:] * [0, 1, 1, 1, 0] for x in VECTORS[:3]])
conj, real = each(mp.conj), each(mp.re)


def _matrix(n: int, entry: Any) -> Any:
    return np.array([[entry(mp.mpf(j), mp.mpf(k)) for k in range(n)] for j in range(n)])


def dft(n: int) -> Any:
    return _matrix(n, lambda j, k: mp.expjpi(-2 * j * k / n))


def _cosines(n: int) -> Any:
    return _matrix(n, lambda j, k: 2 * mp.cospi(j * (2 * k + 1) / 2 / n))


def _orthonormal_cosines(n: int) -> Any:
    return _cosines(n) / [[mp.sqrt(n * (2 if j else 4))] for j in range(n)]


def _inverse_cosines(n: int) -> Any:
    return _cosines(n).T / [n * (2 if j else 4) for j in range(n)]


def _along_all(matrix: Any) -> Any:
    return lambda x: matrix(len(x)) @ (x if x.ndim == 1 else x @ matrix(x.shape[1]).T)


_fft, _ifft = _along_all(dft), _along_all(lambda n: conj(dft(n)) / n)


def _irfft(half: Any) -> Any:
    return real(_ifft(np.concatenate([half, conj(half[-2:0:-1])])))


def _convolved(x: Any, y: Any) -> Any:
    rows = [[np.convolve(a, b) for b in y] for a in x]
    return [rows[0][0], rows[0][1] + rows[1][0], rows[1][1]]


def _detrended(x: Any) -> Any:
    places = np.arange(8) - mp.mpf(3.5)
    return x - x.mean() - places * (places @ x) / (places @ places)


def _segments(x: Any, centres: bool) -> Any:
    """The spectra of segments of 4 with a Hann window, which overlap by half."""
    parts = [x[i : i + 4] - centres * x[i : i + 4].mean() for i in (0, 2, 4)]
    return np.array([_fft(part * [0, 0.5, 1, 0.5])[:3] for part in parts])


def _cross_spectrum(x: Any, y: Any) -> Any:
    return (conj(_segments(x, True)) * _segments(y, True)).mean(0) * [1, 2, 1] / 1.5


def _spectrum(function: Any, *signals: Any) -> Any:
    return function(*signals, nperseg=4)[1]


def _one_frame(function: Any, half: Any) -> Any:
    return function(half[:, None], window=np.ones(8), nperseg=8, boundary=False)[1][:4]


_ROWS = [(half[None],) for (half,) in _HALVES]
FFT = cases("numpy.fft", [
    ("fft", _fft, _REAL + _HALVES),
    ("ifft", _ifft, _REAL + _HALVES),
    ("fft2 fftn", _fft, _PLANES),
    ("ifft2 ifftn", _ifft, _PLANES),
    ("rfft", lambda x: _fft(x)[:5], _REAL),
    ("rfft2 rfftn", lambda x: _fft(x)[:, :3], _PLANES),
    ("ihfft", lambda x: _ifft(x)[:5], _REAL),
    ("irfft", _irfft, _HALVES),
    ("irfft2 irfftn", lambda x: _irfft(x[0]), _ROWS),
    ("hfft", lambda x: 8 * _irfft(conj(x)), _HALVES),
    ("fftfreq", lambda d: np.array([0, 1, 2, -2, -1]) / d / 5, grid([0.1]), lambda f, d: f(5, d)),
    ("rfftfreq", lambda d: np.arange(3) / d / 5, grid([0.1]), lambda f, d: f(5, d)),
]) + cases("scipy.fft", [
    ("dct", _along_all(_cosines), _REAL),
    ("dct", _along_all(_orthonormal_cosines), grid(x[:7] for x in VECTORS),
     lambda f, x: f(x, norm="ortho")),
    ("idct", _along_all(_inverse_cosines), _REAL),
    ("idct", _along_all(lambda n: _orthonormal_cosines(n).T), grid(x[:7] for x in VECTORS),
     lambda f, x: f(x, norm="ortho")),
    ("dctn", _along_all(_cosines), _PLANES),
    ("idctn", _along_all(_inverse_cosines), _PLANES),
])  # fmt: skip
SIGNAL = cases("scipy.signal", [
    ("convolve fftconvolve", np.convolve, TWO),
    ("correlate", lambda x, y: np.convolve(x, y[::-1]), TWO),
    ("convolve2d", _convolved, _TILES),
    ("correlate2d", lambda x, y: _convolved(x, y[::-1, ::-1]), _TILES),
    ("detrend", _detrended, ONE),
    ("welch", lambda x: _cross_spectrum(x, x), ONE, _spectrum),
    ("csd", _cross_spectrum, TWO[:3], _spectrum),
    ("stft", lambda x: _segments(x, False).T / 2, ONE,
     lambda f, x: f(x, nperseg=4, boundary=None)[2]),
    ("istft", lambda x: 8 * _irfft(x)[:4], _HALVES, _one_frame),
])  # fmt: skip
