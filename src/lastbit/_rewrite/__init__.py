"""`lastbit.rewrite`: the same mathematics, in a form that keeps its digits."""
