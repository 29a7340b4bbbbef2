"""Types and errors that cross the wire. Only `requests` uses Pydantic, which clients never load."""
