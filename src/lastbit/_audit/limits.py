"""What a program holds that no wider run can see past."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lastbit._audit.locations import locate
from lastbit._formats import FLOAT32, FLOAT64, is_complex
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site, sites_of
from lastbit._interpreter.walk import is_check, is_sampler

_MOST = 8


def _threshold(site: Site, atom: Any) -> str | None:
    """How a literal reads as a value of `finfo`, if it does."""
    aval = atom.aval
    if (
        not isinstance(atom, Literal)
        or not has_float_dtype(aval)
        or is_complex(aval.dtype)
        or aval.shape
    ):
        return None
    value = abs(float(np.asarray(atom.val).astype(aval.dtype)))
    # A Python number has not met the program's dtype yet.
    for dtype in {aval.dtype, *((FLOAT32, FLOAT64) if aval.weak_type else ())}:
        info = jnp.finfo(dtype)
        times = value / float(info.eps)
        # In 16 bits, a small multiple of eps is an everyday factor.
        most = 8192 if info.bits >= 32 else int(site.name not in ("mul", "div"))
        is_eps = 1 <= times <= most and times.is_integer()
        if is_eps or value == float(info.tiny):
            name = "tiny" if not is_eps else "eps" if times == 1 else f"eps times {times:.0f}"
            return f"{dtype}'s {name}"
    return None


def limits_of(jaxpr: Any) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for site in sites_of(jaxpr, opens=lambda site: not is_sampler(site)):
        if is_sampler(site):
            continue
        causes = [
            f"A constant at {{}} is {name}, as from finfo, and stays so in the reference."
            for atom in site.equation.invars
            if (name := _threshold(site, atom))
        ]
        if site.name == "pure_callback" and any(map(has_float_dtype, site.out_avals)):
            if not is_check(site):
                causes.append("The callback at {} runs in its own dtype, so its error is not seen.")
        for cause in causes:
            where = locate(site)
            found[cause.format(f"{Path(where.file).name}:{where.line}")] = None
    return tuple(found)[:_MOST]
