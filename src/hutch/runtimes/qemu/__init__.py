"""The QEMU runtime."""
