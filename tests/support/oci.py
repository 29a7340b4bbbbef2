"""Images made for the tests."""

import gzip
import hashlib
import io
import json
import tarfile

from hutch.images.base import ARCHITECTURE

from .programs import debian_program

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def busybox():
    """One static program: no C library, and no shell unless it is linked as one."""
    return debian_program("busybox-static", "usr/bin/busybox").read_bytes()


def entry(name, type=tarfile.REGTYPE, content=b"", **attributes):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mode = type, len(content), 0o755
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    return member, content


def link(name, target, type=tarfile.SYMTYPE):
    return entry(name, type, linkname=target)


def tar(*entries):
    """Each is from `entry`, or is a name and the content of a file."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for member, content in entries:
            archive.addfile(
                entry(member, content=content)[0] if isinstance(member, str) else member, io.BytesIO(content)
            )
    return file.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Image:
    def __init__(self, *layers, architecture=ARCHITECTURE, compress=gzip.compress, **config):
        self.layers = layers
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
        self.config = json.dumps(
            {"os": "linux", "architecture": architecture, "rootfs": rootfs, "config": config}
        ).encode()
        self.blobs = {}
        self.manifest = json.dumps(
            {
                "schemaVersion": 2,
                "mediaType": MANIFEST,
                "config": self.describe(self.config, "application/vnd.oci.image.config.v1+json"),
                "layers": [
                    self.describe(compress(each), "application/vnd.oci.image.layer.v1.tar+gzip") for each in layers
                ],
            }
        ).encode()

    def describe(self, blob, media_type):
        self.blobs[digest(blob)] = blob
        return {"mediaType": media_type, "digest": digest(blob), "size": len(blob)}

    def oci_archive(self):
        index = {"schemaVersion": 2, "manifests": [self.describe(self.manifest, MANIFEST)]}
        blobs = [(f"blobs/{name.replace(':', '/')}", blob) for name, blob in self.blobs.items()]
        return tar(
            ("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'), ("index.json", json.dumps(index).encode()), *blobs
        )


def with_a_shell(*layers, **config):
    tools = [
        link(f"bin/{name}", "busybox") for name in ("sh", "cat", "ls", "id", "find", "stat", "mkdir", "rm", "head")
    ]
    passwd = b"root:x:0:0::/root:/bin/sh\napp:x:500:600::/home/app:/bin/sh\n"
    return Image(tar(("bin/busybox", busybox()), *tools, ("etc/passwd", passwd)), *layers, **config)
