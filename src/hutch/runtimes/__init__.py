"""What isolates a sandbox. A runtime starts the agent, and tells when it has gone; the agent does the rest."""
