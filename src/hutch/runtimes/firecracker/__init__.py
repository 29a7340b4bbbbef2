"""The Firecracker runtime."""
