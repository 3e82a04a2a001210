"""What an audit found, as plain data: renderers read it, and JSON holds it whole."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Location:
    """An expression in a source file.

    `source` is the text of `line`, stripped; it is empty where Python has no source.
    Columns count the characters of the unstripped lines from 0, and are None if unknown.
    """

    file: str
    line: int
    source: str
    function: str = ""
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None


@dataclass(frozen=True)
class Element:
    """One number as the program computed it, and as the reference did."""

    value: float
    accurate: float


NO_ELEMENT = Element(math.nan, math.nan)


@dataclass(frozen=True)
class Finding:
    """A line or an argument that made the result wrong.

    Attributes:
        kind: "cancellation", "accumulation", "narrowing cast", "inaccurate primitive",
            "overflow", "underflow", "nan", "constant", "comparison", "compiler", "instability",
            "rounding", "integer overflow", "input", "absorbed update" or "matmul precision".
        share: its part of the output's error, from 0 to 1. For an absorbed update, the part of
            the elements that stay as they were.
        detail: what happened there, in a sentence.
        advice: what to do about it.
        location: the user's expression; `file`, `line` and `source` are its.
        library: the library's frame beneath it, if the loss is inside a library call.
        backward: whether autodiff made the operation, for the backward pass.
        digits_before, digits_after: correct digits of its worst operand, and of its result.
            They are NaN where the fault is no loss of digits. For a wrap or a narrowed argument,
            `digits_after` are those that the function's result has left.
        operands, result: at the worst element. A sum shows its term with the largest error.
        fed_by: the lines whose rounding it magnified, nearest first.
        scope, stack, iteration: where it is worst. The stack runs from the audited function to
            `location`. The iteration is that of the outermost loop, or None outside any.
        digits_if_fixed: the digits of the worst result, measured in a replay that follows the
            advice. None if that cannot be measured.
        argument: the name of the argument, for the kind "input". `location` is its first use.
    """

    kind: str
    share: float
    detail: str
    advice: str
    location: Location
    library: Location | None
    primitive: str
    dtype: str
    backward: bool
    digits_before: float
    digits_after: float
    operands: tuple[Element, ...]
    result: Element
    fed_by: tuple[Location, ...]
    scope: str = ""
    stack: tuple[Location, ...] = ()
    iteration: int | None = None
    digits_if_fixed: float | None = None
    argument: str = ""

    @property
    def file(self) -> str:
        return self.location.file

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def source(self) -> str:
        return self.location.source


@dataclass(frozen=True)
class Line:
    """A line of the error's budget: the share of the error that its own roundings make."""

    file: str
    line: int
    source: str
    share: float


@dataclass(frozen=True)
class Scope:
    """The same for the sites of one scope, with the correct digits of what it hands on.

    `name` is a path such as "layer_3/attention", and is empty outside any scope.
    """

    name: str
    share: float
    digits: float


@dataclass(frozen=True)
class Tensor:
    """A float result of one operation: the most digits that it lacks, and its true magnitudes."""

    location: Location
    primitive: str
    dtype: str
    shape: tuple[int, ...]
    backward: bool
    digits_lost: float
    smallest: float  # of the nonzero elements; inf if there is none
    largest: float


@dataclass(frozen=True)
class Loop:
    """The digits that a loop's worst carried value lacks, after some of its steps."""

    location: Location
    steps: tuple[int, ...]
    digits_lost: tuple[float, ...]


@dataclass(frozen=True)
class Profile:
    """An argument that is a range, and the digits over it. Those of an empty bin are NaN."""

    name: str
    low: float
    high: float
    dtype: str
    shape: tuple[int, ...]
    worst: tuple[float, ...]  # its first elements, at the reported input
    edges: tuple[float, ...] = ()  # of the bins, which are those of its first element
    fewest: tuple[float, ...] = ()
    typical: tuple[float, ...] = ()


@dataclass(frozen=True)
class Survey:
    """The search of a call's ranges."""

    arguments: tuple[Profile, ...]
    points: int
    is_complete: bool
    is_cut: bool  # by the time limit
    lossy: float  # the share of the random points that lose a digit


@dataclass(frozen=True)
class Diagnosis:
    """Everything but the outputs' errors. The scopes are in the order in which they ran."""

    reference: str  # "float64", "float64 pairs" or "four float64 words"; empty without one
    doubt: str = ""  # why the reference is not trusted; empty if it is
    limits: tuple[str, ...] = ()  # a sentence for each thing that the reference cannot see past
    input_digits: float | None = None  # what rounding the inputs would leave, if it was measured
    ill_conditioned: bool = False  # whether that is no more than the computation left
    findings: tuple[Finding, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    loops: tuple[Loop, ...] = ()
    # The lines of the user's files that the locations name, as they were at the audit.
    sources: dict[str, tuple[str, ...]] = field(default_factory=dict)
    verdict: str = ""  # empty where the digits alone must tell, as in a report from before verdicts
    reason: str = ""
    lines: tuple[Line, ...] = ()
    scopes: tuple[Scope, ...] = ()
    metric_name: str = ""
    metric: float | None = None
    notes: tuple[str, ...] = ()  # on what is no fault, but may surprise
    meant_digits: float | None = None  # those that a wrap or a narrowed argument leaves
    makes_nan: bool = False  # whether a result has a NaN that came with no argument
    survey: Survey | None = None


@dataclass(frozen=True)
class Placement:
    """Where a call ran. The defaults stand for a stored report that does not say."""

    platform: str | None = None
    devices: tuple[str, ...] = ()
    process_index: int | None = None
