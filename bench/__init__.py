"""Measures Hutch beside its baselines. Run it with scripts/bench."""
