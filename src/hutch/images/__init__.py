"""Root file systems, and the agent that runs on them."""
