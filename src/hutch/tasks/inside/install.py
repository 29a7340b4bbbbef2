#!/usr/bin/env python3
"""Unpacks one directory of an npm package, once its checksum is seen to be right."""

import base64
import hashlib
import json
import os
import shutil
import tarfile
import tempfile
import urllib.request

_SECONDS = 60
# Large, and of no use without a microphone.
_UNWANTED = "voice"


def main(registry: str, package: str, version: str, directory: str, into: str) -> None:
    with urllib.request.urlopen(f"{registry}/{package}/{version}", timeout=_SECONDS) as reply:
        published = json.load(reply)["dist"]
    with tempfile.TemporaryFile() as file, urllib.request.urlopen(published["tarball"], timeout=_SECONDS) as reply:
        shutil.copyfileobj(reply, file, 1 << 20)
        file.seek(0)
        if (
            "sha512-" + base64.b64encode(hashlib.file_digest(file, "sha512").digest()).decode()
            != published["integrity"]
        ):
            raise SystemExit(f"{package} {version} does not have the checksum that the registry gives.")
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r|gz", bufsize=1 << 16) as archive:
            for member in archive:
                wanted = member.isfile() and member.name.startswith(directory) and _UNWANTED not in member.name
                if wanted and ".." not in member.name.split("/"):
                    member.name, member.mode, member.uid, member.gid = member.name[len(directory) :], 0o755, 0, 0
                    archive.extract(member, into, numeric_owner=True)


if __name__ == "__main__":
    main(*(os.environ[name] for name in ("REGISTRY", "PACKAGE", "VERSION", "DIRECTORY", "INTO")))
