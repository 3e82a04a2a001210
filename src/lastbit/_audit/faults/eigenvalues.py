"""Derivatives of eigenvectors and singular vectors, which divide by the gaps between values."""

from lastbit._audit.blame.places import dtype_of
from lastbit._audit.faults.inquiry import Inquiry
from lastbit._audit.locations import locate
from lastbit._engine.blocks import Node
from lastbit._engine.expressions import ancestors, maker
from lastbit._engine.patches import Edit, Patch
from lastbit._formats import precision
from lastbit._reference.widening import FIND_A_BASIS
from lastbit._report.findings import Finding


def decomposition_of_gap(node: Node) -> Node | None:
    """The decomposition, if `node` is where JAX subtracts its values from each other."""
    found = maker(node, 1) if node.site.name == "sub" else None
    if found and found.site.name in FIND_A_BASIS and found in ancestors(node.makers[:1], 3):
        return found if locate(found.site) == locate(node.site) else None
    return None


def divided_by_gaps(node: Node) -> Node | None:
    """The decomposition, if `node` is where JAX divides by those gaps."""
    gaps = ancestors([node], 4) if node.site.name in ("div", "integer_pow") else ()
    return next(filter(None, map(decomposition_of_gap, gaps)), None)


def finding_at(inquiry: Inquiry, decomposition: Node, is_exact: bool) -> Finding:
    """A rule for the whole function gives the limit as the values part. Two replays seek it."""
    name, case = decomposition.site.name, inquiry.case
    values = "singular values" if name == "svd" else "eigenvalues"
    alike = [n for n in inquiry.graph.nodes if n.site.name == name]
    split = 2.0 ** (-27 if case.words == 1 else -45)  # which the first word can hold
    first, second = (
        case.replay(inquiry.exactly([Patch(n.index, Edit.SPLIT, size) for n in alike]))
        for size in (split, -3 * split)
    )
    digits = min(inquiry.digits(first, second).values(), default=0.0) if second else 0.0
    is_finite = first and all(map(inquiry.is_finite, first))
    exists = is_finite and digits > min(3, 0.15 * precision(dtype_of(decomposition.site)))
    how = "coincide" if is_exact else "coincide, or nearly"
    detail = f"Some {values} {how}, and the derivative of `{name}` divides by their gaps."
    if exists:
        advice = (
            "The derivative of the whole exists. Give the whole matrix function a derivative rule "
            f"of its own with jax.custom_jvp, which uses f' where {values} are equal. Where they "
            "are, no width helps."
        )
    else:
        advice = (
            f"The result depends on single vectors, which have no derivative where {values} are "
            "equal, so no width helps. Use only the values, stop the gradient of the vectors, or "
            "break the symmetry of the matrix."
        )
    kind = "nan" if is_exact else "cancellation"
    return inquiry.finding(
        decomposition,
        kind,
        detail,
        advice,
        backward=True,
        digits_if_fixed=digits if exists else None,
    )


def in_place_of(inquiry: Inquiry, finding: Finding) -> Finding | None:
    """If a finding of lost digits is at the gaps, the one that says so."""
    if finding.primitive == "sub" and finding.kind == "cancellation":
        for node in filter(None, map(decomposition_of_gap, inquiry.graph.nodes)):
            if locate(node.site) == finding.location:
                return finding_at(inquiry, node, is_exact=False)
    return None
