"""Leaves a server running in a named sandbox, and finds both again. Run it as often as you like."""

from hutch import Sandbox

sandbox = Sandbox.get_or_create("notes", ttl="10m")
sandbox.extend("10m")

# An id starts at most once, so a second run gets the first run's server.
server = sandbox.start("python3 -u -m http.server 8000", id="server")
next(chunk for chunk in server.output() if "Serving" in chunk.text)

sandbox.run("echo visit >>visits.txt")
visits = sandbox.run(["curl", "--silent", "localhost:8000/visits.txt"]).stdout.count("visit")
print(f"visit {visits}, to the server with pid {server.info().pid}")
