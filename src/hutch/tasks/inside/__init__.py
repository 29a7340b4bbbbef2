"""Scripts that run in sandboxes. Those in Python have the standard library alone."""
