"""What the runtimes share that give each sandbox a Linux kernel of its own."""
