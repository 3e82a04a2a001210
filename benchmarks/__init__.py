"""Speed, beside the fastest peer in the same run."""
