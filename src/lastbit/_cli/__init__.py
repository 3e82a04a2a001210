"""The `lastbit` command. Nothing here imports JAX before the user's code has had its turn."""
