"""Answers a guest's DNS queries, whichever server it meant them for."""

import contextlib
from functools import partial
from ipaddress import ip_address

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdataclass
import dns.resolver
import dns.reversename
import dns.rrset
from dns.rdatatype import RdataType

from ...models.rules import host_name
from ...wire import Wire
from .guest import Guest
from .outside import Outside, passing
from .policy import Refused
from .ranges import closed_range

# Short, so that a guest soon learns what new rules make of a name.
_TTL = 5
_LONGEST_QUERY = 1024
# A guest has no IPv6, and HTTPS records would bring addresses and hide the name of a TLS connection.
_PASSED_ON = {
    RdataType[kind] for kind in ("CAA", "CNAME", "MX", "NAPTR", "NS", "PTR", "SOA", "SRV", "SSHFP", "TLSA", "TXT")
}


async def answer(outside: Outside, guest: Guest, packet: bytes, over_tcp: bool) -> bytes | None:
    """None for what is not a query."""
    try:
        query = dns.message.from_wire(packet[:_LONGEST_QUERY])
        reply = dns.message.make_response(query, recursion_available=True)
        (question,) = query.question
    except dns.exception.DNSException, ValueError:
        return None
    asked = question.name.to_text(omit_final_dot=True)
    try:
        if not (name := host_name(asked)) or question.rdclass != dns.rdataclass.IN:
            raise dns.resolver.NXDOMAIN
        guest.policy.check_lookup(name)
        if records := await _records(outside, guest, name, question.rdtype):
            reply.answer.append(dns.rrset.from_text_list(question.name, _TTL, "IN", question.rdtype, records))
    except Refused as refusal:
        if question.rdtype != RdataType.AAAA:  # Asked beside every A.
            guest.refuse(f"lookup of {name}", refusal)
        reply.set_rcode(dns.rcode.NXDOMAIN)  # Clients try again after any other refusal.
    except dns.resolver.NXDOMAIN:
        reply.set_rcode(dns.rcode.NXDOMAIN)
    except dns.exception.DNSException, OSError:
        reply.set_rcode(dns.rcode.SERVFAIL)
    return reply.to_wire(max_size=65535 if over_tcp else max(query.payload, 512), prefer_truncation=True)


async def answer_over_tcp(outside: Outside, guest: Guest, wire: Wire) -> None:
    unread = b""
    while data := await wire.receive():
        unread += data
        while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
            if not (reply := await answer(outside, guest, unread[2:end], over_tcp=True)):
                return
            await wire.send(len(reply).to_bytes(2) + reply)
            unread = unread[end:]
    await wire.finish()


async def _records(outside: Outside, guest: Guest, name: str, kind: RdataType) -> list[str]:
    if kind == RdataType.A:
        return await _addresses(outside, guest, name)
    if kind not in _PASSED_ON:
        return []
    if name.endswith(".arpa"):  # The names of the owner's machines are the owner's.
        with contextlib.suppress(dns.exception.DNSException, ValueError):
            if not closed_range(ip_address(dns.reversename.to_address(dns.name.from_text(name)))):
                return [record.to_text() for record in await outside.resolver.records(name, kind)]
        raise dns.resolver.NXDOMAIN
    return [record.to_text() for record in await outside.resolver.records(name, kind)]


async def _addresses(outside: Outside, guest: Guest, name: str) -> list[str]:
    # Neither of these needs an address here.
    if name in outside.mirrors.names or outside.is_proxied(name):
        return [str(guest.names.stand_in(name))]
    found = passing(await outside.resolver.any_addresses(name), partial(guest.policy.check_lookup, name))
    if found and (guest.policy.singles_out(name) or found[0].version == 6):
        return [str(guest.names.stand_in(name))]
    return [str(guest.names.give(address, name)) for address in found]
