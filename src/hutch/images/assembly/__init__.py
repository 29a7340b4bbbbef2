"""Turns layers into a root file system, in a process of its own.

A layer is never unpacked. Its names go into a tree in memory and its contents straight into one EROFS file, so no
name in it is ever a path on the host.
"""
