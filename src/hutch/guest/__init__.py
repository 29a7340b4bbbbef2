"""The agent that is PID 1 in every sandbox, and the formats it shares with the host. Standard library only."""
