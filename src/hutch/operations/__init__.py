"""Looking after a node: its status, and checks of its host."""
