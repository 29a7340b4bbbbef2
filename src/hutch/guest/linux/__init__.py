"""The agent's part in a microVM."""
