"""A report with every part filled in, made without an audit, for the renderers' tests."""

import dataclasses
import math

import numpy as np

from lastbit._audit.report import Report
from lastbit._report.findings import (
    Diagnosis,
    Element,
    Finding,
    Line,
    Location,
    Loop,
    Scope,
    Tensor,
)
from lastbit._report.report import Output

SOURCE = (
    "def spread(x):",
    "    total, _ = lax.scan(add, 0.0, x * x)",
    "    mean = jnp.mean(x)",
    "    return jnp.log(total / x.size - mean**2)",
)


def at(line, column=None, end_column=None, file="model.py"):
    return Location(file, line, SOURCE[line - 1].strip(), "spread", column, line, end_column)


FINDING = Finding(
    kind="cancellation",
    share=0.97,
    detail="Two nearly equal numbers were subtracted.",
    advice="Subtract the mean before squaring.",
    location=at(4, 19, 43),
    library=Location("/env/site-packages/flax/norm.py", 7, "return a - b", "subtract"),
    primitive="sub",
    dtype="float32",
    backward=True,
    digits_before=6.9,
    digits_after=1.25,
    operands=(Element(1000000.5, 1000000.53125), Element(1e6, 1e6)),
    result=Element(math.nan, 0.53125),
    fed_by=(at(2), at(3)),
    scope="layer_1/norm",
    stack=(at(2), at(4, 19, 43)),
    iteration=7,
    digits_if_fixed=6.5,
)
DIAGNOSIS = Diagnosis(
    reference="float64",
    limits=("A callback ran in float32.",),
    input_digits=1.5,
    ill_conditioned=True,
    findings=(FINDING,),
    tensors=(
        Tensor(at(2), "mul", "float32", (64,), False, 0.0, 9.9e5, 1.1e6),
        Tensor(at(3), "div", "float16", (), False, 0.5, 1e-7, 7e4),
        Tensor(at(4), "sub", "float32", (), True, 6.0, math.inf, 0.0),
    ),
    loops=(Loop(at(2), (1, 2, 4, 64), (0.0, 0.1, 0.4, 1.2)),),
    sources={"model.py": SOURCE},
    verdict="faulty",
    reason="Most of the error comes from model.py:4.",
    lines=(Line("model.py", 3, SOURCE[2].strip(), 0.75), Line("model.py", 2, "", 0.25)),
    scopes=(
        Scope("layer_0/norm", 0.02, 6.9),
        Scope("layer_1/norm", 0.979, 1.25),
        Scope("head", 0.001, 1.25),
    ),
    metric_name="kl",
    metric=0.25,
)
OUTPUT = Output(
    path="",
    dtype=np.dtype("float32"),
    digits=1.25,
    max_abs_error=0.03125,
    max_rel_error=math.inf,
    max_ulps=5.2e5,
    _words=1,
    _full_digits=7.2,
    _normwise_digits=1.25,
    _elementwise_digits=0.0,
    _borrows_scale=False,
    _ulp_counts=(60, 30, 0, 9, 0, 1),
)


def sample(value=None, name="spread", outputs=(OUTPUT,), **changes):
    """The report, with `changes` to its diagnosis."""
    diagnosis = dataclasses.replace(DIAGNOSIS, **changes)
    return Report(value, value, outputs, name, (), diagnosis)


def located(location, **changes):
    """The report, with its finding at `location`."""
    return sample(findings=(dataclasses.replace(FINDING, location=location),), **changes)


def saying(words):
    """A report in which everything that a user can name holds `words`."""
    location = Location(words, 1, words, words, 0, 1, len(words))
    finding = dataclasses.replace(
        FINDING,
        location=location,
        library=location,
        fed_by=(location,),
        detail=words,
        advice=words,
        scope=words,
        stack=(location,) * 2,
    )
    return sample(
        name=words,
        outputs=(dataclasses.replace(OUTPUT, path=words),) * 2,
        doubt=words,
        limits=(words,),
        findings=(finding,),
        tensors=(Tensor(location, words, "float32", (), False, 1.0, 1.0, 2.0),),
        loops=(Loop(location, (1,), (1.0,)),),
        sources={words: (words,)},
        reason=words,
        lines=(Line(words, 1, words, 1.0),),
        metric_name=words,
    )
