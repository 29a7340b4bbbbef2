import base64
import hmac
import json

import pytest
from support.daemon import eventually
from support.tasks import events, run

from hutch import Sandbox

pytestmark = pytest.mark.slow


def settled(task):
    return eventually(lambda: task.info().webhook != "due" and task.last_seen.webhook, 60)


def test_the_end_is_reported_signed_and_again_until_it_is_taken(daemon, forge):
    forge.hook_statuses = [500, 302, 500]
    task = run("exit 3", lifecycle={"webhook": "https://hooks.example.com/hook?token={a}"})
    eventually(lambda: forge.hooks)
    daemon.restart()
    assert settled(task) == "delivered"
    assert (len(forge.hooks) >= 4, len({headers["webhook-id"] for headers, _ in forge.hooks})) == (True, 1)
    key = base64.b64decode(daemon.cli("task", "secret").stdout.removeprefix("whsec_"))
    headers, body = forge.hooks[-1]
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    assert (json.loads(body)["type"], json.loads(body)["data"]["exit_code"]) == ("task.failed", 3)
    assert Sandbox.list() == []


def test_it_is_under_the_rules_of_egress(daemon, forge):
    lifecycle = {"webhook": "http://lan.example.net/hook"}
    refused = run("true", lifecycle=lifecycle)
    assert (settled(refused), forge.hooks, refused.last_seen.state) == ("failed", [], "completed")
    assert "refused" in events(refused, "webhook")[0]
    assert settled(run("true", lifecycle=lifecycle, sandbox={"network": {"allow": ["10.9.0.10:80"]}})) == "delivered"
