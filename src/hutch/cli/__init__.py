"""The `hutch` command."""
