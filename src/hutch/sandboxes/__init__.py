"""Sandboxes: their lifecycle, pools, processes and files, and their adoption after a restart."""
