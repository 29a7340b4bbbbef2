"""The syntax of Dockerfiles."""
