"""Volumes: named file systems that outlive sandboxes."""
