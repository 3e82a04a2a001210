"""Running a traced program one site at a time.

A program is flattened into a `graph` of `blocks`. Sites with the same primitive, parameters and
types share their `kernels`, so the time to compile follows the distinct kernels (`cache`). The
`walk` drives control flow from Python, and compiles only the body of a long loop.

A `replay` runs each site as the reference does, or in another mode. The `shadow` run computes each
float both ways, and its `adjoint` says how much of the result's error each site made.
"""
