"""Sandboxes' links, and their way out."""
