"""`check_grads`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._audit.calls import require_concrete
from lastbit._audit.limits import limits_of
from lastbit._formats import is_complex, is_inexact, real_dtype
from lastbit._formats.ulps import ulp
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._reference.leaves import widen
from lastbit._reference.reference import words_needed
from lastbit._transforms.number import DoubleDouble
from lastbit.testing._differences import Problem, Slope, Survey
from lastbit.testing._leaves import fail, is_whole
from lastbit.testing._tolerances import Tolerance, gradient_tolerance
from lastbit.testing._values import rng_for
from lastbit.testing._wide import WideFunction

__tracebackhide__ = __unittest = True

_ASIDE = 2.0**-11  # how far from a kink a rule is judged, relative to the element


def check_grads(fun: Callable[..., Any], args: Sequence[Any], *, rtol: Tolerance = None) -> None:
    """Assert that JAX's first derivatives of `fun(*args)` agree with finite differences.

    The function and its derivative rules both run in float64 or wider, so rounding neither
    hides a wrong rule nor condemns a right one. Arguments that are not floats are held fixed.

    Args:
        args: a tuple of pytrees.
        rtol: a number, or a dict by dtype. It defaults to `gradient_tolerance(dtype)`, and
            is the loosest of the argument's and the results'.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, such as (x,), not {type(args)}.")
    leaves, tree = jax.tree.flatten_with_path(tuple(args), is_leaf=is_whole)
    paths = {i: jax.tree_util.keystr(keys) for i, (keys, x) in enumerate(leaves) if _is_float(x)}
    inputs = [jnp.asarray(leaves[i][1]) for i in paths]
    require_concrete(inputs)

    def flat(*floats: Any) -> list[Any]:
        given = dict(zip(paths, floats, strict=True))
        merged = [given.get(i, x) for i, (_, x) in enumerate(leaves)]
        results = fun(*jax.tree.unflatten(tree, merged))
        return [jnp.asarray(y) for y in jax.tree.leaves(results, is_whole) if _is_float(y)]

    if not any(x.size for x in inputs):
        fail(["No argument holds a float, so there is no derivative to check."])
    point = list(widen(inputs))
    with np.errstate(all="ignore"):
        problem, in_dtype = _problem(flat, inputs, point, rtol)
        wrong, fault = _judge(problem, point)
    names = [f"args{path}" for path in paths.values()]
    if wrong:
        _refuse_callbacks(problem)
        fail(_describe(wrong, fault, names, inputs))
    fail([f"The derivative for {names[leaf]} {text}" for leaf, text in in_dtype])


def _is_float(x: Any) -> bool:
    if isinstance(x, DoubleDouble):
        raise TypeError("check_grads takes no DoubleDouble argument or result. Use .to_array().")
    return isinstance(x, float | complex) or (hasattr(x, "dtype") and is_inexact(x.dtype))


def _weights(values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Random, so that errors do not cancel; 0 for an output with no slope, such as a mask's."""
    rng, weights = rng_for("check_grads"), []
    for y in values:
        weight = rng.uniform(0.5, 1, y.shape) * rng.choice([-1, 1], y.shape)
        if np.iscomplexobj(y):
            weight = weight * np.exp(1j * rng.uniform(0.5, 1, y.shape))
        weights.append(np.where(np.isfinite(y), weight, 0))
    return weights


def _problem(
    flat: Callable[..., list[Any]], inputs: list[Any], point: list[np.ndarray], rtol: Tolerance
) -> tuple[Problem, list[tuple[int, str]]]:
    """Also the leaves whose gradient, as JAX really computes it, is not finite."""
    count, primal = len(inputs), WideFunction(flat, inputs)
    results = primal.subject.jaxpr.out_avals
    values = primal(words_needed(primal.subject.jaxpr), [(x,) for x in point])
    weights = _weights([terms[0] for terms in values])
    if not any(w.any() for w in weights):
        fail(["The function returns no finite float, so there is no derivative to check."])
    loosest = max(gradient_tolerance(y.dtype, rtol) for y in results)
    tolerances = [max(loosest, gradient_tolerance(x.dtype, rtol)) for x in inputs]

    def backward(*arrays: Any) -> Any:
        outputs, pull_back = jax.vjp(flat, *arrays[:count])
        # The product gives each weight its output's sharding.
        return pull_back(
            [w * jnp.ones_like(y) for w, y in zip(arrays[count:], outputs, strict=True)]
        )

    def forward(*arrays: Any) -> Any:
        return jax.jvp(flat, arrays[:count], arrays[count:])[1]

    examples = inputs + [w.astype(y.dtype) for w, y in zip(weights, results, strict=True)]
    try:
        derivative = WideFunction(backward, examples)
    except ValueError as error:
        if "Reverse-mode differentiation does not work" not in str(error):
            raise
        return Problem(primal, WideFunction(forward, inputs * 2), True, weights, tolerances), []
    not_finite = []
    for leaf, gradient in enumerate(widen(jax.jit(backward)(*examples))):
        if (bad := np.argwhere(~np.isfinite(gradient))).shape[0]:
            text = f"is NaN or infinite in {inputs[leaf].dtype} for {len(bad)} of {gradient.size}"
            not_finite.append((leaf, f"{text} elements, first {bad[0].tolist()}."))
    return Problem(primal, derivative, False, weights, tolerances), not_finite


def _aside(point: list[np.ndarray]) -> list[np.ndarray]:
    """A point close by, with no ties and no zeros. Whole numbers still truncate to themselves."""
    rng, moved = rng_for("aside"), []
    for x in point:
        offset = _ASIDE * rng.uniform(0.1, 1, x.shape)
        if np.iscomplexobj(x):
            offset = offset * np.exp(1j * rng.uniform(0.5, 1, x.shape))
        moved.append(np.where(x == 0, offset, x * (1 + offset)))
    return moved


def _judge(problem: Problem, point: list[np.ndarray]) -> tuple[list[Slope], str]:
    """The slopes that fail, and why. Any doubt is taken to twice as many words."""
    least = words_needed(problem.primal.subject.jaxpr)
    wrong: list[Slope] = []
    rough: list[Slope] = []
    for words in sorted({least, min(2 * least, 4)}):
        try:
            survey = Survey(problem, words, point)
            found = survey.wrong()
            if not found and survey.rough():  # a kink has no one slope
                survey = Survey(problem, words, _aside(point))
                found = survey.wrong()
        except UnsupportedPrimitiveError:
            if words == least:
                raise
            break
        wrong, rough = found, survey.rough()
        is_plainly_wrong = any(s.measured != 0 and s.excess > 16 * s.noise for s in wrong)
        if is_plainly_wrong or (not wrong and not rough and survey.is_sharp()):
            break
    if wrong:
        return wrong, "disagrees with finite differences"
    return rough, "cannot be checked, as the differences do not settle,"


def _refuse_callbacks(problem: Problem) -> None:
    """A callback rounds the step away, so a disagreement says nothing of the rule."""
    limits = [text for text in limits_of(problem.primal.subject.jaxpr.jaxpr) if "callback" in text]
    if limits:
        raise UnsupportedPrimitiveError(
            f"Differences cannot be taken in extended precision. {' '.join(limits)}\n"
            "Use jax.test_util.check_grads, which takes them in the function's own dtype."
        )


def _describe(wrong: list[Slope], fault: str, names: list[str], inputs: list[Any]) -> list[str]:
    lines = []
    for leaf in sorted({s.leaf for s in wrong}):
        x, slopes = inputs[leaf], [s for s in wrong if s.leaf == leaf]
        worst = max(slopes, key=lambda s: s.excess)
        index = [int(i) for i in np.unravel_index(worst.elements[0], x.shape)]
        part = f", {'real' if worst.unit == 1 else 'imaginary'} part" * is_complex(x.dtype)
        with np.errstate(all="ignore"):
            error, size = np.abs(worst.claimed - worst.measured), np.abs(worst.measured)
            steps = error / ulp(np.asarray(size), real_dtype(x.dtype))
            relative = error / size
        count = len({int(s.elements[0]) for s in slopes})
        searched = "at least " if x.size > Survey.ONE_BY_ONE else ""
        lines += [
            f"The derivative for {names[leaf]} {fault} in {searched}{count} of {x.size} elements.",
            f"  worst element  {index or 'the only one'}{part}",
            f"  by JAX's rules {worst.claimed:.9g} (of a weighted sum of the results)",
            f"  by differences {worst.measured:.9g}",
            f"  error          {relative:.2%}, or {steps:.4g} ulps of {x.dtype}",
        ]
    return lines
