import socket
import subprocess

import httpx
import pytest
from support.daemon import eventually
from support.oci import MANIFEST
from support.programs import debian_program

from hutch import Images

# The hash is of `Registry.password`.
HTPASSWD = "tester:$2b$04$gYqs28syfeFBz3q/syFBfOMo66V49CpI8jcwiCTDNgzGZjRXduXgu\n"


class Registry:
    username, password = "tester", "made up"

    def __init__(self, port):
        self.host = f"127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=f"http://{self.host}/v2", auth=(self.username, self.password), trust_env=False
        )

    def push(self, name, image, tag="latest"):
        for digest, blob in image.blobs.items():
            location = self.http.post(f"/{name}/blobs/uploads/").raise_for_status().headers["Location"]
            self.http.put(f"{location}&digest={digest}", content=blob).raise_for_status()
        return self.put(name, tag, image.manifest, MANIFEST)

    def put(self, name, tag, manifest, media_type):
        self.http.put(
            f"/{name}/manifests/{tag}", content=manifest, headers={"Content-Type": media_type}
        ).raise_for_status()
        return f"{self.host}/{name}:{tag}"


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """Debian's own, on loopback, with a password."""
    directory = tmp_path_factory.mktemp("registry")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (directory / "htpasswd").write_text(HTPASSWD)
    (directory / "config.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {directory}}}}}\nhttp: {{addr: '127.0.0.1:{port}'}}\n"
        f"auth: {{htpasswd: {{realm: tests, path: {directory}/htpasswd}}}}\n"
    )
    command = [debian_program("docker-registry", "usr/bin/docker-registry"), "serve", directory / "config.yml"]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (directory / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env={}) as server:
        try:
            eventually(listening)
            yield Registry(port)
        finally:
            server.kill()


@pytest.fixture
def load(daemon, tmp_path):
    def import_archive(archive, name="loaded"):
        (tmp_path / "archive").write_bytes(archive if isinstance(archive, bytes) else archive.oci_archive())
        return Images().import_archive(tmp_path / "archive", name=name)

    return import_archive
