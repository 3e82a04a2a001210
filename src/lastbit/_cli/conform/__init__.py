"""`lastbit conform`: testing a backend."""
