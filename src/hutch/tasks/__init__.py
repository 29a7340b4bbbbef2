"""Takes a manifest through a sandbox to a patch, and survives any crash."""
