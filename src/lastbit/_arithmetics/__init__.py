"""The arithmetics that the interpreter can run a program in, and their rules."""
