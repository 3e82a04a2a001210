"""The scaled modified Bessel functions: the ascending series, and then Hankel's."""

from lastbit._words import elementary
from lastbit._words.arithmetic import scale, sqrt
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.order import absolute, where, with_sign_of
from lastbit._words.special import tables
from lastbit._words.special.steps import horner


@kernel
def _scaled(size: Words, *, order: int) -> Words:
    size = fence(size)
    far, unit = size.head >= tables.bessel_start(size.count), tables.bessel_unit(size.count)
    z = scale(size, 1 / unit)
    series = horner(tables.bessel(size.count, order), where(far, 1 / z, z * z), far)
    near = series * elementary.exp(-size)
    return where(far, series / sqrt(size), near * size if order else near)


def bessel_i0e(x: Words) -> Words:
    return _scaled(absolute(x), order=0)


def bessel_i1e(x: Words) -> Words:
    return with_sign_of(_scaled(absolute(x), order=1), x.head)
