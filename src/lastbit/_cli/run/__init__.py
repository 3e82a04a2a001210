"""`lastbit run`: auditing the jitted functions of a script."""
