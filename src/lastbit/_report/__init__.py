"""Results as data, and their JSON."""
