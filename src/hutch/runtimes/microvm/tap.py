"""Joins a guest to its machine's link.

Every guest has the same address, which the machine's network namespace translates to that of the link. So a restored
guest needs no new settings, and one that forges addresses gets nowhere.
"""

from pathlib import Path

from ...guest.linux.volumes import PRIVILEGED_PORTS
from ...host import programs
from ...network import hub

NAME, MTU = "tap0", hub.MTU
GATEWAY_ADDRESS, GUEST_ADDRESS = "198.18.0.5", "198.18.0.6"
GUEST_MAC, _GATEWAY_MAC = "02:00:00:00:00:06", "02:00:00:00:00:05"
_SMALLEST_BURST = 1 << 20
_RULES = """
table ip hutch {{
    chain inward {{ type nat hook prerouting priority dstnat; iifname "eth0" dnat to {guest}; }}
    chain outward {{ type nat hook postrouting priority srcnat; oifname "eth0" snat to {link}; }}
    chain forward {{
        type filter hook forward priority filter; policy drop;
        iifname "eth0" accept
        ip saddr {guest} ct state established,related accept
        ip saddr {guest} meta l4proto {{ tcp, udp }} ct state new limit rate 4000/second burst 4000 packets accept
    }}
    chain input {{
        type filter hook input priority filter; policy drop;
        iifname "{tap}" ip saddr {guest} tcp sport < {privileged} accept
        meta l4proto tcp reject with tcp reset
    }}
}}
"""
# The table of connections is in the host's kernel. The rate above and these times, in seconds, bound a guest's share.
_BRIEF = ("udp_timeout", "udp_timeout_stream", "tcp_timeout_syn_sent", "tcp_timeout_time_wait", "tcp_timeout_close")
_TRACKING = {"tcp_be_liberal": 1, "tcp_loose": 0, **dict.fromkeys(_BRIEF, 10)}
_SETTINGS = {f"netfilter/nf_conntrack_{name}": value for name, value in _TRACKING.items()} | {
    "ipv4/ip_forward": 1,
    # The table of neighbours is the host's too, and each forged sender that got an answer would take a place in it.
    f"ipv4/conf/{NAME}/arp_ignore": 2,
}


def make(link_address: str, owner: int, bytes_per_second: int) -> None:
    """In the machine's network namespace, with which it all goes."""
    commands = [
        f"tuntap add dev {NAME} mode tap user {owner} vnet_hdr",
        f"link set {NAME} address {_GATEWAY_MAC} mtu {MTU} up",
        f"address add {GATEWAY_ADDRESS}/30 dev {NAME}",
        f"neighbour add {GUEST_ADDRESS} lladdr {GUEST_MAC} dev {NAME} nud permanent",
    ]
    programs.run("ip", "-batch", "-", input="\n".join(commands))
    rules = _RULES.format(guest=GUEST_ADDRESS, link=link_address, tap=NAME, privileged=PRIVILEGED_PORTS.stop)
    programs.run("nft", "--file", "-", input=rules)
    for name, value in _SETTINGS.items():
        Path("/proc/sys/net", name).write_text(str(value))
    burst = max(bytes_per_second // 100, _SMALLEST_BURST)
    shaping = f"root tbf rate {bytes_per_second}bps burst {burst} limit {8 * burst}"
    programs.run("tc", "-batch", "-", input="".join(f"qdisc add dev {end} {shaping}\n" for end in (NAME, "eth0")))
