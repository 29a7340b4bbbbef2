import asyncio
import socket
import ssl
from urllib.parse import urlsplit

import httpx
import pytest
from support.world import HOST_ON_LAN

from hutch import AsyncSandbox, Sandbox, UnreachableError
from hutch.network.authority import self_signed

pytestmark = pytest.mark.slow


def test_beyond_loopback_there_is_only_tls(own_daemon, world, monkeypatch):
    settings = f'[server]\nhost = "0.0.0.0"\n[previews]\nhost = "{HOST_ON_LAN}"\n[pool]\nsize = 0\nspares = 0\n'
    daemon = own_daemon(settings + world.settings(), world=world)
    certificate = (daemon.home / "certificate.pem").read_text()
    daemon.restart()
    assert (daemon.home / "certificate.pem").read_text() == certificate and "PRIVATE" not in certificate
    url = f"https://{HOST_ON_LAN}:{urlsplit(daemon.status()['url']).port}"
    link = {"url": url, "token": (daemon.home / "token").read_text()}
    with world.inside("outside"):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http{url[5:]}/healthz", trust_env=False)
        with pytest.raises(UnreachableError, match="HUTCH_CA_FILE"):
            Sandbox.list(**link)
        monkeypatch.setenv("HUTCH_CA_FILE", str(daemon.home / "certificate.pem"))
        next((sandbox := Sandbox.create(**link)).start("echo hello >a; python3 -um http.server 8000").output())
        assert [each.id for each in asyncio.run(AsyncSandbox.list(**link))] == [sandbox.id]
        preview, trusting = urlsplit(sandbox.preview(8000).url), ssl.create_default_context(cadata=certificate)
        peer = socket.create_connection((HOST_ON_LAN, preview.port))
    with trusting.wrap_socket(peer, server_hostname=HOST_ON_LAN) as secure:
        secure.sendall(f"GET /a HTTP/1.1\r\nHost: {preview.netloc}\r\nConnection: close\r\n\r\n".encode())
        assert (preview.scheme, secure.makefile("rb").read().endswith(b"hello\n")) == ("https", True)


def test_the_owners_certificate_is_served_and_a_bad_one_is_named(own_daemon, tmp_path):
    (pem := tmp_path / "own.pem").write_text("nonsense")
    daemon = own_daemon(f'[server]\ntls_certificate = "{pem}"\n[pool]\nsize = 0\nspares = 0\n', start=False)
    assert f"{pem} is not a certificate and its key" in daemon.cli("serve", "--detach").stderr
    pem.write_text(self_signed(["127.0.0.1"]))
    assert {"name": "certificate", "outcome": "ok"}.items() < daemon.report("health")[-1].items()
    assert httpx.get(
        f"{daemon.status()['url']}/readyz", verify=ssl.create_default_context(cafile=pem), trust_env=False
    ).is_success
