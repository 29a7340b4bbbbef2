"""The network between the daemon and its sandboxes."""
