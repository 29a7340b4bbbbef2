"""The logins that `docker login` has saved for this user."""

import base64
import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from ..models.errors import InvalidError
from ..models.references import split_registry

_HELPER_SECONDS = 60


def docker_logins(wanted: Callable[[str], bool]) -> dict[str, tuple[str, str]]:
    """For each registry that is `wanted`, from the file itself or from the credential helper that it names."""
    path = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    if not path.exists():
        return {}
    logins = {}
    try:
        config = json.loads(path.read_bytes())
        entries, helpers = config.get("auths", {}), config.get("credHelpers", {})
        for server in {**entries, **helpers}:
            # Keys with a longer path hold other things, such as the token that refreshes a login.
            registry, path_there = split_registry(server.split("://")[-1] + "/")
            if not wanted(registry) or path_there.strip("/") not in ("", "v1", "v2"):
                continue
            if saved := entries.get(server, {}).get("auth"):
                username, _, password = base64.b64decode(saved).decode().partition(":")
                logins[registry] = username, password
            elif (helper := helpers.get(server) or config.get("credsStore")) and (login := _ask(helper, server)):
                logins[registry] = login
    except (ValueError, AttributeError, TypeError, KeyError) as error:
        raise InvalidError(f"{path} is malformed: {error}") from None
    return logins


def _ask(helper: str, server: str) -> tuple[str, str] | None:
    """None if it has no answer: the image may need none."""
    try:
        command = [f"docker-credential-{helper}", "get"]
        answer = subprocess.run(
            command, input=server.encode(), capture_output=True, check=True, timeout=_HELPER_SECONDS
        )
    except OSError, subprocess.SubprocessError:
        return None
    login = json.loads(answer.stdout)
    return (login["Username"], login["Secret"]) if login["Secret"] else None
