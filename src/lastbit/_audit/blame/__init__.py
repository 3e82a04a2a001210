"""From a result's error to its budget, its findings and a verdict.

The engine's adjoint gives each site's share of the error (`attribution`), and so the `budget`.
Sites that lose far more than a rounding are `culprits`. The `verdict` weighs them against what no
rewriting would help: a solver's tolerance and chaos (`loops`), and the problem's `conditioning`.
"""
