"""Runs Codex on the prompt. Its events have no tokens before the end, so those in its session file are added."""

import contextlib
import glob
import os
import signal
import subprocess
import sys
import threading

_LOOK_SECONDS = 0.1


class Sessions:
    def __init__(self) -> None:
        home = os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")
        self._pattern = os.path.join(glob.escape(home), "sessions/*/*/*/*.jsonl")
        self._places = {path: os.path.getsize(path) for path in glob.glob(self._pattern)}
        self._lock = threading.Lock()

    def report(self, then: bytes = b"") -> None:
        with self._lock:
            for path in glob.glob(self._pattern):
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    file.seek(self._places.get(path, 0))
                    while (line := file.readline()).endswith(b"\n"):
                        self._places[path] = file.tell()
                        if b'"type":"token_usage_record"' in line[:200]:
                            sys.stdout.buffer.write(line)
            sys.stdout.buffer.write(then)
            sys.stdout.buffer.flush()


def main() -> None:
    sessions, ended = Sessions(), threading.Event()
    with open(os.environ["HUTCH_PROMPT_FILE"], "rb") as prompt:
        codex = subprocess.Popen(sys.argv[1:], stdin=prompt, stdout=subprocess.PIPE)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Codex gets its own, and may have more to say.

    def keep_reporting() -> None:
        while not ended.wait(_LOOK_SECONDS):
            sessions.report()

    (reporter := threading.Thread(target=keep_reporting)).start()
    for line in codex.stdout or ():
        sessions.report(line)
    status = codex.wait()
    ended.set()
    reporter.join()
    sessions.report()
    sys.exit(128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
