"""Special functions of real float64 words, within 256u² or 4096u⁴."""

from lastbit._words.special.bessel import bessel_i0e, bessel_i1e
from lastbit._words.special.gamma import betaln, digamma, gamma, lgamma
from lastbit._words.special.incomplete import betainc, igamma, igamma_grad_a, igammac
from lastbit._words.special.normal import erf, erf_inv, erfc, erfcinv, erfcx, log_ndtr, ndtr, ndtri
from lastbit._words.special.zeta import polygamma, zeta
