"""Snapshots: their files, their records and their lineage."""
