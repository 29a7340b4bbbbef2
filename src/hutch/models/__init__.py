"""Types and errors that cross the wire. `fields`, `access` and `requests` use Pydantic, which clients never load."""
