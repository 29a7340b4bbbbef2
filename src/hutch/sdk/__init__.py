"""The Python client. Its logic is written once, as coroutines; `blocking` runs them without an event loop."""
