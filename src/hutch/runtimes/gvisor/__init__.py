"""The gVisor runtime."""
