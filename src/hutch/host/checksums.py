"""Checksums that find damage. They are no defence against somebody who can write to the home."""

import hashlib
from pathlib import Path

import xxhash


def checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
