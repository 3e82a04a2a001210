"""Finding the lines that lost the digits.

One run computes every value twice, as traced and in the reference's arithmetic, and
records where the two part (`shadow`). That says which sites look guilty. A second
program has a switch for each site (`switches`), and says which of them the output
depends on: the suspects are tried first, then the rest by bisection (`search`).
"""
