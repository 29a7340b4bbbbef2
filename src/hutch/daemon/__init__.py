"""The daemon as a program: set-up, start and stop."""
