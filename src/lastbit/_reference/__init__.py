"""The true value of a result, its self-check, and the measures of error."""
