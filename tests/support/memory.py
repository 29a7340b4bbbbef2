"""A process that holds values in its memory alone."""

_KEEPER = """
import os, socket, sys
values, server = [], socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while True:
    with server.accept()[0] as peer:
        values += peer.recv(100).decode().split()[1:]
        peer.sendall(" ".join(values).encode())
"""


def start_keeper(sandbox):
    process = sandbox.start(["python3", "-Sc", _KEEPER])
    next(process.output())
    return process


def remember(sandbox, value=""):
    """Adds the value, in memory and to a file. Returns what each then holds; memory is None without a keeper."""
    ask = f"exec 3<>/dev/tcp/127.0.0.1/7000 && echo + {value} >&3 && cat <&3"
    result = sandbox.run(f"printf '%s ' {value} >>values; cat values; echo; {ask}")
    files, _, memory = result.stdout.partition("\n")
    return files.split(), None if result.exit_code else memory.split()
