"""All that knows JAX's private names, files and tracebacks, or how its releases differ."""

# ruff: noqa: F403
from lastbit._compat.functions import *
from lastbit._compat.literals import *
from lastbit._compat.lowering import *
from lastbit._compat.primitives import *
from lastbit._compat.programs import *
from lastbit._compat.sources import *
