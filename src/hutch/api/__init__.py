"""The HTTP API: routes, authentication and streaming. It holds no logic of its own."""
