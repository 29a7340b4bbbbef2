"""The kinds of agent: how each is installed and run, and what its output means."""
