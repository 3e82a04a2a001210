"""Edits of the source files of a traced function, and running the function with them."""
