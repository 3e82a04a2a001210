"""A plan as an edit of the user's source: casts to another dtype and back, and `precision=`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import libcst as cst
import libcst.matchers as m
import numpy as np

from lastbit._arithmetics.treatments import Action, Treatment
from lastbit._formats import FLOAT32, FLOAT64, is_complex, precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site, sites_of
from lastbit._patches.edits import ATOM, Edits, enclosed
from lastbit._patches.files import NoPatch, SourceFile
from lastbit._patches.places import Place, Vocabulary, evaluated
from lastbit._patches.versions import Trace, Version
from lastbit._tuning.dataflow import Dataflow, members
from lastbit._tuning.search import Search
from lastbit._tuning.ways import NAMES

_TAKE_A_PRECISION = frozenset(
    """
    conv conv_general_dilated convolve correlate dot dot_general einsum inner matmul tensordot vdot
    """.split()
)
_CONVERTS = m.OneOf(*map(m.Name, ("array", "asarray", "astype", "convert_element_type")))
# Each has its dtype for its last argument.
_CAST = m.Call(m.Attribute(attr=m.Name("astype")), [m.Arg()]) | m.Call(
    m.Attribute(attr=_CONVERTS), [m.Arg(), m.Arg(keyword=None)]
)
_AT = m.Subscript(m.Attribute(attr=m.Name("at")))
_DTYPE = m.Arg(keyword=m.Name("dtype"))
_RESULT = -1  # as a reader


def _dtype_for(way: Treatment, unit: Site) -> np.dtype:
    """The plain dtype that does what the way does, or more."""
    floats = [a.dtype for a in unit.in_avals + unit.out_avals if has_float_dtype(a)]
    next_wider = FLOAT32 if min(map(precision, floats)) < 24 else FLOAT64
    dtypes: dict[str, np.dtype] = {
        "float32": FLOAT32,
        "float64": FLOAT64,
        "add in float32": FLOAT32,
        "add in float64": FLOAT64,
    }
    if way.action is Action.UNFUSE and FLOAT64 not in floats:
        dtypes[NAMES[way]] = next_wider
    if isinstance(way.dtype, np.dtype) and way.dtype.itemsize > 1:
        dtypes[NAMES[way]] = way.dtype
    if NAMES[way] not in dtypes or any(map(is_complex, floats)):
        raise NoPatch(f"No cast does what the plan does at {unit.where()} ({NAMES[way]}).")
    if dtypes[NAMES[way]] == FLOAT64 and not jax.enable_x64.value:
        raise NoPatch(
            f"The plan needs float64 at {unit.where()}, and JAX casts to that only with "
            "jax_enable_x64 on."
        )
    return dtypes[NAMES[way]]


def _recast(dtype: str, node: Any) -> Any:
    given = next((x for x in node.args if m.matches(x, _DTYPE)), node.args[-1])
    new = given.with_changes(value=cst.parse_expression(dtype))
    return node.with_changes(args=[new if x is given else x for x in node.args])


def _cast_again(dtype: str, node: Any, convert: str = "") -> Any:
    """A Python number has no methods, so what may be one goes through a function."""
    if convert:
        return cst.Call(
            cst.parse_expression(convert), [cst.Arg(node), cst.Arg(cst.parse_expression(dtype))]
        )
    method = cst.Attribute(enclosed(node, ATOM), cst.Name("astype"))
    return cst.Call(method, [cst.Arg(cst.parse_expression(dtype))])


def _with_precision(matmul: str, node: Any) -> Any:
    if isinstance(node, cst.BinaryOperation):
        operands = [cst.Arg(x.with_changes(lpar=(), rpar=())) for x in (node.left, node.right)]
        node = cst.Call(cst.parse_expression(matmul), operands)
    (highest,) = cst.parse_expression('f(precision="highest")').args  # type: ignore[attr-defined]
    others = [x for x in node.args if not m.matches(x, m.Arg(keyword=m.Name("precision")))]
    return node.with_changes(args=[*others, highest])


class _Patcher:
    def __init__(self, search: Search, trace: Trace) -> None:
        self._search, self._trace = search, trace
        self.edits: dict[SourceFile, Edits] = {}
        self._vocabulary = functools.cache(Vocabulary.at)
        numbers, jaxpr = {unit.key: n for n, unit in enumerate(search.units)}, search.goal.jaxprs[0]
        flow = Dataflow(jaxpr.jaxpr, numbers, len(jaxpr.in_avals))
        self._operands = [[set(members(sites)) for sites in each] for each in flow.operands]
        self._readers: dict[int, set[int]] = {}
        results = [set(members(sites)) for sites in flow.results]
        for reader, operands in [*enumerate(self._operands), (_RESULT, results)]:
            for source in (source for sources in operands for source in sources):
                self._readers.setdefault(source, set()).add(reader)
        self._frames: list[Any] = [next(iter(trace.stack(unit)), None) for unit in search.units]
        self._made = {
            stack[0]: site.out_avals[-1]
            for site in sites_of(jaxpr, opens=lambda site: site.key not in numbers)
            if site.out_avals and not site.is_backward and (stack := trace.stack(site))
        }

    def _place(self, frame: Any) -> Place:
        if frame is None or (place := self._trace.place(frame)) is None:
            raise NoPatch("The plan changes an operation that is no expression of your source.")
        return place

    def _name(self, place: Place, path: str) -> str:
        text = self._vocabulary(place)(path)
        self._edits(place).imports |= self._vocabulary(place).imports
        return text

    def _edits(self, place: Place) -> Edits:
        return self.edits.setdefault(place.file, Edits())

    def at_highest(self, units: list[int]) -> None:
        for place in map(self._place, dict.fromkeys(self._frames[n] for n in units)):
            callee = getattr(place.node, "func", None)
            function: Any = callee and evaluated(callee, place.visits[0])
            is_of_jax = getattr(function, "__module__", "").startswith("jax")
            if not callee or (is_of_jax and function.__name__ in _TAKE_A_PRECISION):
                matmul = "" if callee else self._name(place, "jax.numpy.matmul")
                self._edits(place).then(place.node, functools.partial(_with_precision, matmul))
            else:
                context = self._name(place, "jax.default_matmul_precision")
                self._edits(place).contexts[place.statement] = f'{context}("highest")'

    def _units_at(self, frame: Any) -> set[int]:
        return {n for n, own in enumerate(self._frames) if own == frame}

    def _reading(self, frame: Any) -> set[Any]:
        """The frames that read its value. None stands for the function's result."""
        units, sites = self._units_at(frame), self._search.units
        readers = {r for n in units if not sites[n].is_backward for r in self._readers.get(n, ())}
        forward = (r for r in readers - units if r == _RESULT or not sites[r].is_backward)
        return {None if r == _RESULT else self._frames[r] for r in forward}

    def _aval(self, place: Place, node: Any) -> Any:
        made = (
            a
            for f, a in self._made.items()
            if f.file_name == place.file.name and place.file.node_at(f) is node
        )
        value = next(made, None) or evaluated(node, place.visits[0])
        return value if hasattr(value, "dtype") and hasattr(value, "shape") else None

    def _back(self, place: Place, dtype: np.dtype, may_be_cast: bool) -> str:
        """An argument's dtype keeps the code general, unless another edit casts that argument."""
        moment, code = place.visits[0], place.visits[0].code
        first = next(x for x in place.moments if x.call == moment.call).locals
        for name in () if may_be_cast else code.co_varnames[: code.co_argcount]:
            x: Any = moment.locals.get(name)
            if isinstance(x, jax.Array) and x.dtype == dtype and x.shape and x is first.get(name):
                return f"{name}.dtype"
        return self._name(place, f"jax.numpy.{dtype.name}")

    def _is_a_cast(self, frame: Any) -> bool:
        return frame is not None and m.matches(self._place(frame).node, _CAST)

    def _require_alike(self, dtypes: Mapping[int, np.dtype]) -> None:
        """To widen every run of a line does no harm, but to narrow every run may."""
        units = self._search.units
        narrowed = {(self._frames[n], units[n].name) for n in dtypes}
        for n, unit in enumerate(units):
            if n not in dtypes and (self._frames[n], unit.name) in narrowed:
                raise NoPatch(f"The plan does not narrow {unit.where()} each time that it runs.")

    def _needs_casts(self, frame: Any, stays: Mapping[Any, bool], narrows: bool) -> bool:
        """Whether its operands do not come in the new dtype. A wide operand promotes the other."""
        units, count = self._units_at(frame), len(self._frames)
        forward = (n for n in units if not self._search.units[n].is_backward)
        operands = [sources for n in forward for sources in self._operands[n] if sources - units]
        are_cast = [all(s < count and stays.get(self._frames[s]) for s in x) for x in operands]
        is_operator = isinstance(self._place(frame).node, cst.BinaryOperation | cst.AugAssign)
        promotes = is_operator and not narrows and len(units) == 1
        return not (any(are_cast) and (promotes or all(are_cast)))

    def _cast_operands(self, place: Place, dtype: np.dtype, cast_already: set[Any]) -> None:
        name = self._name(place, f"jax.numpy.{dtype.name}")
        operands = (x.value.value if m.matches(x, _AT) else x for x in place.operands())
        avals = {x: self._aval(place, x) for x in operands if x not in cast_already}
        arrays = [x for x, a in avals.items() if has_float_dtype(a) and a.dtype != dtype]
        for x in arrays[-1:] if isinstance(place.node, cst.AugAssign) else arrays:
            is_scalar = isinstance(x, cst.Name) and not avals[x].shape
            convert = self._name(place, "jax.numpy.asarray") if is_scalar else ""
            self._edits(place).then(x, functools.partial(_cast_again, name, convert=convert))

    def in_dtypes(self, dtypes: Mapping[int, np.dtype], narrows: bool) -> None:
        """Each expression's operands are cast, and its value is cast back for other readers."""
        if narrows:
            self._require_alike(dtypes)
        by_width = sorted(dtypes.items(), key=lambda item: item[1].itemsize)
        chosen = {self._frames[n]: dtype for n, dtype in by_width}
        # A value that is wanted in both dtypes is cast back after its other readers.
        for frame, dtype in list(chosen.items()) if not narrows else ():
            if (readers := self._reading(frame)) & chosen.keys() and None not in readers:
                chosen |= {r: dtype for r in readers - chosen.keys() if not self._is_a_cast(r)}
        stays = {
            frame: all(
                chosen[r] == dtype if r in chosen else self._is_a_cast(r)
                for r in self._reading(frame)
            )
            for frame, dtype in chosen.items()
        }
        cast_already = {self._place(frame).node for frame in chosen if stays[frame]}
        functions = {(frame.file_name, frame.function_name) for frame in chosen}
        for frame, dtype in chosen.items():
            place = self._place(frame)
            made: Any = self._made.get(frame)
            if self._is_a_cast(frame) or any(
                m.matches(x, _DTYPE) for x in getattr(place.node, "args", ())
            ):
                name = self._name(place, f"jax.numpy.{dtype.name}")
                self._edits(place).then(place.node, functools.partial(_recast, name))
            if not self._is_a_cast(frame) and self._needs_casts(frame, stays, narrows):
                self._cast_operands(place, dtype, cast_already)
            method, call = place.around[:2]
            is_cast_next = m.matches(call, _CAST) and call.func is method
            if not stays[frame] and has_float_dtype(made) and not is_cast_next:
                back = self._back(place, made.dtype, len(functions) > 1)
                self._edits(place).then(place.node, functools.partial(_cast_again, back))


def patched(search: Search, ways: Mapping[int, Treatment]) -> Version:
    """The function with the plan written into its source. It meets the plan's goal.

    Raises:
        NoPatch: it says why there is none.
    """
    highest = [n for n, way in ways.items() if way.action is Action.HIGHEST]
    dtypes = {n: _dtype_for(way, search.units[n]) for n, way in ways.items() if n not in highest}
    trace = Version(search.goal.fun, search.goal.statics).trace(*search.goal.first_call)
    patcher = _Patcher(search, trace)
    patcher.at_highest(highest)
    patcher.in_dtypes(dtypes, any(way.action is Action.NARROW for way in ways.values()))
    version = trace.edited(patcher.edits).version
    if search.goal.score(version.fun).spare < 0:
        callers = (site for n in dtypes for site in search.units[n].callers())
        if loop := next((site for site in callers if site.name in ("scan", "while")), None):
            raise NoPatch(
                f"The plan keeps the state of the loop at {loop.where()} wide, and a cast "
                "inside the loop cannot."
            )
        raise NoPatch("With casts in place of the plan, the function misses the goal.")
    return version
