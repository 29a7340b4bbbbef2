"""Forwards and tunnels. Only `handle` is imported before one is opened, as the rest is slow to import."""
