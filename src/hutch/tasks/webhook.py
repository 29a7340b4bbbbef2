"""Reports a task's end, as the Standard Webhooks specification has it. The request leaves from a sandbox."""

import base64
import hmac
import time

from ..host.keyring import Keyring
from ..models.records import to_json
from ..models.requests import CreateSandbox, StartProcess
from . import networks
from .chores import chore
from .failure import Failure, Passing
from .retries import delay
from .task import Task
from .workbench import last_lines

_SECONDS = 30
_BODY = "/tmp/body.json"


def signing_secret(keyring: Keyring, project: str) -> str:
    return "whsec_" + base64.b64encode(_key(keyring, project)).decode()


async def _send_in_time(task: Task) -> None:
    limit = time.time() + task.settings.timeouts.provision, Passing("internal", "There was no room to send it.")
    with task.report.operation("webhook"):
        await task.unless_condemned(None, _send(task), lambda: limit)


async def notify(task: Task) -> None:
    info, journal, policy = task.info, task.journal, task.settings.retries.webhook
    while not await task.news.until(lambda: info.webhook != "due", journal.webhook_after - time.time()):
        try:
            await _send_in_time(task)
        except Failure as failure:
            journal.webhook_tries += 1
            again = isinstance(failure, Passing) and journal.webhook_tries < policy.attempts
            seconds = delay(policy, journal.webhook_tries)
            journal.webhook_after = time.time() + seconds
            task.log.note("webhook", f"{failure} " + (f"Trying again in {seconds:.1f} s." if again else "Given up."))
            await task.log.flush()
            await task.save(**({} if again else {"webhook": "failed"}))
        else:
            await task.save(webhook="delivered")


async def _send(task: Task) -> None:
    info = task.info
    body = to_json({"type": f"task.{info.state}", "timestamp": info.ended_at, "data": info})
    async with chore(task, "internal", "webhook", CreateSandbox(network=networks.for_chores(task))) as bench:
        id, moment = f"{task.uid}-{int(info.ended_at.timestamp() * 1000) if info.ended_at else 0}", int(time.time())
        signed = hmac.digest(_key(task.facilities.keyring, info.project), f"{id}.{moment}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "Hutch",
            "webhook-id": id,
            "webhook-timestamp": moment,
            "webhook-signature": f"v1,{base64.b64encode(signed).decode()}",
        }
        command = ["curl", "-sS", "--globoff", "--max-time", str(_SECONDS), "-o", "/dev/null", "-w", "%{http_code}"]
        command += [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
        command += ["--data-binary", f"@{_BODY}", "--url", str(task.manifest.lifecycle.webhook)]
        await bench.write(_BODY, body)
        ran, status, tail = await bench.output("webhook", StartProcess(command=command, timeout=2 * _SECONDS))
        if status.startswith(b"2"):
            return
        if refusals := await bench.refusals():
            raise Failure("internal", f"It is refused: {refusals[-1]}.")
    why = last_lines(tail.replace("000", ""), 1) if ran.exit_code else f"The answer was {status[:3].decode()}"
    raise (Failure if status == b"410" else Passing)("internal", f"{why}.")


def _key(keyring: Keyring, project: str) -> bytes:
    return keyring.sign(f"webhooks of {project}")
