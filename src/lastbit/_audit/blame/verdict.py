"""Whether lost digits are a fault, or are lost as they must be."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lastbit._audit.blame import hardware, notes, reasons, wording
from lastbit._audit.blame.attribution import Attribution, Case, follow_decision
from lastbit._audit.blame.conditioning import input_gap
from lastbit._audit.blame.culprits import Culprit, Lineup
from lastbit._audit.blame.explanation import findings_of
from lastbit._audit.blame.formulas import formulas_for
from lastbit._audit.blame.loops import Growth, Solver, is_linear
from lastbit._audit.blame.replays import contraction, distance_to_go
from lastbit._engine.backward.slopes import SATURATED
from lastbit._formats import precision
from lastbit._formats.simulated import Narrow
from lastbit._reference.reference import Truth
from lastbit._reference.target import Gap
from lastbit._reference.widening import FIND_A_BASIS
from lastbit._report.report import Output

SHORT = 0.5  # digits short of the working dtype, from which a result may be faulty
_MOST = 0.5  # of the error
_ILL = 1.5  # digits that rounding the inputs must cost, for a problem to be ill-conditioned
_AS_MUCH = 10**0.5
_GRAVE = 3.5  # digits
_WORTH_A_REMARK = 2e9  # the work up to which a run is made only to choose the reason


def working_digits(output: Output, dtype: Narrow) -> float:
    """All that a result can be expected to have, when `dtype` does the work."""
    is_narrower = precision(dtype) < precision(output.dtype)
    return precision(dtype) * math.log10(2) if is_narrower else output._full_digits


def _has_better_form(culprit: Culprit) -> bool:
    return culprit.is_firm and any(formulas_for(culprit.worst))


class Judge:
    """It `has_flips` if rounding changed a result that is no float.

    Any search finds a root, so where it `is_at_a_root`, a cancellation is a fault only if it has a
    known better form.
    """

    def __init__(
        self, case: Case, found: Attribution, truth: Truth, has_flips: bool, is_at_a_root: bool
    ) -> None:
        self._is_at_a_root = is_at_a_root
        self._case, self._found, self._truth, self._has_flips = case, found, truth, has_flips
        self._lineup = Lineup(case, found)
        self._target = None if case.worst is None else case.targets[case.worst]
        self._digits = self._target.output.digits if self._target else math.inf
        self._short = -math.log10(case.unit) - self._digits
        # A stable algorithm of many steps errs as if its inputs were off by so many roundings.
        self._stable = 4.0 if case.unit > 2.0**-12 else 16.0
        self._moved: Gap | None = None

    def fields(self) -> dict[str, Any]:
        """Those of a `Diagnosis`. Where the digits alone tell the verdict, it is left out."""
        case = self._case
        fields: dict[str, Any] = {}
        culprits, reason = self.weigh()
        is_lost = self._has_flips or any(t.output._has_lost_digits for t in case.targets.values())
        # Deep models lose up to a digit more than their products' factors do.
        is_magnified = culprits or (
            self._short >= _ILL and reason in ("", reasons.state(case.dtype))
        )
        findings = hardware.findings(case, self._lineup.suspects) if is_magnified else ()
        if self._has_flips and not findings:
            findings = hardware.spoilt_integers(case, self._lineup.suspects)
        if findings or culprits:
            findings = findings or findings_of(case, self._found, self._lineup.suspects, culprits)
            reason = reasons.faulty(findings[0], case.is_broken, case.dtype)
            fields = {"verdict": "faulty", "reason": reason, "findings": findings}
        elif is_lost:
            fields = {"verdict": "expected", "reason": reason or self._ordinary()}
        # A recipe errs by about a rounding, which does not hide a line that loses far more.
        is_shown = self._found.chaos or (self._truth.is_fitted and (findings or culprits))
        if self._truth.doubt and not is_shown:
            return fields | {"verdict": "", "reason": ""}
        if self._moved is not None and self._target:
            digits = self._target.digits(self._moved.largest)
            fields |= {
                "input_digits": digits,
                "ill_conditioned": self._is_ill_conditioned(_AS_MUCH),
            }
        return fields

    def weigh(self) -> tuple[Sequence[Culprit], str]:
        """The culprits; or else the reason, if it is not the ordinary one."""
        case, found, lineup = self._case, self._found, self._lineup
        if case.is_broken:
            if case.solvers and found.pads_elsewhere:
                return (), reasons.tolerance(case.solvers[-1].node)
            return self._for_a_nan(), ""
        if self._short < SHORT:
            return (self._flips(), "") if self._has_flips else ((), "")
        if found.chaos:
            return (), reasons.chaos(found.chaos)
        if reason := self._basis() or self._converged():
            return (), reason
        if growth := self._growth():
            is_bounded = not growth.blows_up and not is_linear(case.places, growth.node)
            if is_bounded and lineup.passes_on_a_state(lineup.instability(growth)):
                return (), reasons.chaos(growth)
            return self._unstable(growth), ""
        if found.is_by_decisions:
            return self._flips(), ""
        if found.is_by_compiler(case.unit) and self._short >= 1 and lineup.suspects:
            if case.solvers and self._digits >= 1:
                return (), ""
            culprit = contraction(case, found, lineup)
            if found.ends_by_luck and lineup.states_around(culprit):
                firm = [loss for loss in lineup.losses() if loss.is_firm]
                return self._unexcused(firm), reasons.state(case.dtype)
            if culprit.is_firm or self._short >= _ILL:
                return self._unexcused([culprit]), ""
        losses = lineup.losses()
        if losses and notes.is_magic_rounding(node := case.places.nodes[losses[0].worst.number]):
            if losses[0].worst.run.largest >= 0.5:
                return (), reasons.on_purpose(node)
        if self._is_residual(losses):
            return (), reasons.residual(case.dtype)
        passing = [c for c in losses if not c.is_firm and lineup.passes_on_a_state(c)]
        if culprits := self._unexcused([c for c in losses if c not in passing]):
            return culprits, ""
        return ((), reasons.state(case.dtype)) if passing else (self._unexplained(), "")

    def _is_residual(self, losses: Sequence[Culprit]) -> bool:
        """Whether only a difference that is truly zero loses digits.

        It must be the result, or else a gradient that vanishes by symmetry, as a key's bias has.
        """
        if not losses or not self._target:
            return False
        is_zero = self._target.scale <= self._target.leaf.noise
        return all(
            c.kind == "cancellation"
            and not c.is_firm
            and (is_zero or c.worst.site.is_backward)
            and abs(c.worst.result.accurate) <= 1e-6 * abs(c.worst.result.value)
            for c in losses
        )

    def _unexplained(self) -> Sequence[Culprit]:
        """Most of the digits of a well-conditioned problem do not go to ordinary rounding."""
        is_grave = self._short >= max(_GRAVE, self._digits) and not self._case.solvers
        is_grave &= not self._is_at_a_root
        if is_grave and self._lineup.suspects and not self._is_like_inputs(10**_GRAVE):
            return [self._lineup.likeliest()]
        return ()

    def _for_a_nan(self) -> Sequence[Culprit]:
        case, found, lineup = self._case, self._found, self._lineup
        if not lineup.suspects:
            return ()
        if found.traced.largest < 1:
            losses = lineup.losses() if found.traced.largest > 0.01 else ()
            return losses or [contraction(case, found, lineup)]
        if growth := next((g for g in found.growths if g.is_steady and g.blows_up), None):
            return self._unstable(growth)
        flip = lineup.flip(spares_solvers=False) if found.decided.largest >= 1 else None
        return [self._cause_of(flip)] if flip else lineup.losses() or [lineup.likeliest()]

    def _unexcused(self, culprits: Sequence[Culprit]) -> Sequence[Culprit]:
        if self._is_at_a_root and not self._case.is_broken:
            culprits = [c for c in culprits if c.kind != "cancellation" or _has_better_form(c)]
        # Once no digits are left, some of a culprit's error shows at later lines.
        most = _MOST / 2 if self._found.traced.largest > SATURATED else _MOST
        if sum(culprit.claim for culprit in culprits) < most:
            return ()
        firm = [culprit for culprit in culprits if culprit.is_firm]
        if sum(culprit.claim for culprit in firm) >= most:
            # Only a cancellation calls for the note on conditioning, which costs a run.
            is_excused = firm[0].kind != "cancellation" or self._is_like_inputs(_AS_MUCH)
            # A greater loss before it is then the cause, which no better form of it would mend.
            is_fed = culprits[0].worst.number in self._case.places.flow.upstream(firm[0].sites)
            return culprits if is_fed and not is_excused else firm
        return () if self._is_like_inputs(self._stable) else culprits

    def _flips(self) -> Sequence[Culprit]:
        flip = self._lineup.flip(spares_solvers=self._digits >= 1)
        if flip is None:
            return ()
        is_fault = self._short < SHORT or self._unexcused([flip])
        return [self._cause_of(flip)] if is_fault else ()

    def _cause_of(self, flip: Culprit) -> Culprit:
        """The line that spoilt what a decision reads, or the decision itself if none did."""
        if flip.worst.site.out_avals[-1].dtype.kind == "f":
            return flip
        case, read = self._case, frozenset().union(*flip.worst.sources)
        solvers = [solver for solver in case.solvers if solver.norms & read]  # whose test it is
        case = replace(case, solvers=solvers)
        lineup = Lineup(case, follow_decision(case, self._found, flip.sites))
        cause = next((c for c in lineup.losses() if c.claim >= _MOST), None)
        if cause is None or cause.kind == "accumulation":  # a counter is mended at its test
            return flip
        remark = wording.before_a_decision(cause.kind, cause.worst, flip.worst)
        return replace(cause, claim=1.0, is_firm=True, remark=remark, decides=flip.sites)

    def _is_like_inputs(self, times: float) -> bool:
        """Whether the error is within so many `times` what rounding the inputs would cost."""
        error = self._found.compiled.norm
        if self._moved is None:
            self._moved = input_gap(self._case, enough=error / _AS_MUCH)
        return self._moved.norm * times >= error

    def _is_ill_conditioned(self, times: float) -> bool:
        is_large = self._moved is not None and self._moved.largest >= 10**_ILL * self._case.unit
        return is_large and self._is_like_inputs(times)

    def _basis(self) -> str:
        if self._found.compiled.largest > 4:
            return ""
        suspects = self._lineup.suspects
        others = [s for s in suspects if self._lineup.has_other_basis(s)]
        if sum(s.seen.flow for s in others) < _MOST or self._digits > 2:
            others = [s for s in suspects if s.site.name in FIND_A_BASIS]
            others *= self._truth.basis_is_arbitrary
        return reasons.basis(self._case.places.nodes[others[0].number]) if others else ""

    @functools.cached_property
    def _solver(self) -> Solver | None:
        """The one that most of the error comes from."""
        sites = self._found.sites
        whole = sum(abs(seen.share) for seen in sites)
        found, unit = self._found, self._case.unit
        stops_elsewhere = self._has_flips or found.is_by_decisions or found.is_by_compiler(unit)
        for solver in reversed(self._case.solvers):  # outermost first
            share = sum(abs(sites[n].share) for n in solver.sites)
            if stops_elsewhere or share >= _MOST * whole > 0:
                return solver
        return None

    def _converged(self) -> str:
        if self._solver and self._short >= 1:
            if 4 * distance_to_go(self._case) >= self._found.compiled.norm:
                return reasons.tolerance(self._solver.node)
        return ""

    def _growth(self) -> Growth | None:
        """That of a loop whose error is about the result's."""
        error = min(self._found.level * self._case.unit, 1.0)
        steady = (growth for growth in self._found.growths if growth.is_steady)
        return next((g for g in steady if error / 100 <= g.error <= 100 * error), None)

    def _unstable(self, growth: Growth) -> Sequence[Culprit]:
        return [replace(self._lineup.instability(growth), remark=reasons.instability(growth))]

    def _ordinary(self) -> str:
        found, dtype = self._found, self._case.dtype
        is_cheap = self._case.places.subject.graph.work < _WORTH_A_REMARK
        if self._short >= _ILL and self._target and (is_cheap or self._moved):
            self._is_like_inputs(_AS_MUCH)
            if self._moved and (self._is_at_a_root or self._is_ill_conditioned(self._stable)):
                return reasons.conditioning(self._target.digits(self._moved.largest))
        if self._solver:
            return reasons.tolerance(self._solver.node)
        if (self._has_flips and self._short < SHORT) or found.is_by_decisions:
            return reasons.ties(dtype)
        return reasons.rounding(dtype, self._moved is not None and self._is_like_inputs(_AS_MUCH))
