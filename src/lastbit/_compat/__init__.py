"""Every import from `jax._src`, and every difference between JAX releases."""

# ruff: noqa: F403
from lastbit._compat.literals import *
from lastbit._compat.lowering import *
from lastbit._compat.primitives import *
from lastbit._compat.programs import *
from lastbit._compat.sources import *
