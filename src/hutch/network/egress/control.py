"""Does as the daemon says, and tells it of events. One daemon follows another on the same socket."""

import asyncio
import contextlib
import json
from collections import OrderedDict
from itertools import islice

from ..orders import Grant, Secret, Settings, line
from .guest import Guest, Names
from .journal import Journal
from .outside import Outside
from .switchboard import Switchboard

_KEPT_NAMES_OF = 1000
_REPORTED_AT_ONCE = 1000


class Control:
    """An order runs `do_<order>(**arguments)`."""

    def __init__(self, switchboard: Switchboard) -> None:
        self._switchboard, self._journal = switchboard, Journal()
        self._settings: Settings | None = None
        # By sandbox, so that they last through a pause, and a fork starts with its source's.
        self._names: OrderedDict[str, Names] = OrderedDict()
        self._daemon: asyncio.StreamWriter | None = None
        self._ending: list[asyncio.Task[None]] = []

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._daemon:
            self._daemon.transport.abort()
        self._daemon, reporting = writer, asyncio.create_task(self._report(writer))
        try:
            with contextlib.suppress(OSError):
                while (text := await reader.readline()).endswith(b"\n") and self._daemon is writer:
                    order, arguments = json.loads(text)
                    getattr(self, f"do_{order}")(**arguments)
        finally:
            reporting.cancel()
            writer.close()

    def do_take_over(self, settings: Settings, secrets: dict[str, Secret], grants: dict[str, Grant]) -> None:
        if settings != self._settings:
            self._settings, self._switchboard.outside = settings, Outside(settings, self._switchboard.secrets)
        self._switchboard.secrets.clear()
        self._switchboard.secrets.update(secrets)
        for address in self._switchboard.guests.keys() - grants.keys():
            self.do_revoke(address)
        for address, grant in grants.items():
            self.do_grant(address, grant)

    def do_grant(self, address: str, grant: Grant) -> None:
        switchboard, sandbox = self._switchboard, grant["sandbox"]
        if not (guest := switchboard.guests.get(address)) or guest.grant["sandbox"] != sandbox:
            if guest:
                switchboard.unplug(address)
            names = self._names[sandbox] = self._names.get(sandbox) or Names(self._names.get(grant["parent"] or ""))
            self._names.move_to_end(sandbox)
            if len(self._names) > _KEPT_NAMES_OF + len(switchboard.guests):
                self._names.popitem(last=False)
            guest = Guest(grant, names, self._journal)
        guest.follow(grant, switchboard.outside.mirrors.rules)
        switchboard.plug_in(address, guest)

    def do_revoke(self, address: str) -> None:
        if guest := self._switchboard.unplug(address):
            self._journal.sum_up(guest.grant["sandbox"])

    def do_end_connections(self, address: str) -> None:
        self._ending = [task for task in self._ending if not task.done()] + self._switchboard.end_connections(address)

    def do_report_in_flight(self, address: str) -> None:
        assert self._daemon
        guest = self._switchboard.guests.get(address)
        self._daemon.write(line("in_flight", address=address, any=bool(guest and guest.busy_with > guest.resting)))

    def do_secret(self, key: str, secret: Secret | None) -> None:
        self._switchboard.secrets.pop(key, None)
        if secret:
            self._switchboard.secrets[key] = secret

    def do_confirm(self, number: int) -> None:
        """After the connections that earlier orders cut have closed."""
        assert self._daemon
        daemon, ending = self._daemon, [task for task in self._ending if not task.done()]
        ended = asyncio.gather(*ending, return_exceptions=True)
        ended.add_done_callback(
            lambda _: None if daemon.is_closing() else daemon.write(line("confirmed", number=number))
        )

    def do_seen(self, number: int) -> None:
        self._journal.seen(number)
        self._journal.news.set()

    async def _report(self, daemon: asyncio.StreamWriter) -> None:
        """One batch at a time."""
        journal, sent = self._journal, 0
        while True:
            journal.news.clear()
            if journal.unseen and journal.unseen[0][0] > sent:
                events = list(islice(journal.unseen, _REPORTED_AT_ONCE))
                daemon.write(line("events", events=events))
                sent = events[-1][0]
            await journal.news.wait()
