"""The policy is only evaluated here. Nothing is sent to any of these addresses."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hutch import InvalidError
from hutch.models.rules import parse_rule
from hutch.network.egress.masking import Mask
from hutch.network.egress.policy import Policy

METADATA = ["169.254.169.254", "169.254.170.2", "fd00:ec2::254", "100.100.100.200", "168.63.129.16", "192.0.0.192"]
DISGUISED = ["::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::", "::ffff:127.0.0.1", "::a00:1"]
OTHERS = ["0.0.0.0", "127.0.0.53", "::1", "::", "10.1.2.3", "172.31.0.1", "192.168.0.1", "100.64.0.1", "fe80::1"]


def permits(allow, address, name=None, deny=()):
    return Policy({"allow": allow, "deny": list(deny)}).permits(name, 80, ip_address(address))


@pytest.mark.parametrize("allow", [["*"], ["0.0.0.0/0", "::/0"], ["*:80"], ["a.example.com"], ["*.example.com"]])
def test_no_mode_opens_a_closed_range(allow):
    closed = [*METADATA, *DISGUISED, *OTHERS, "198.19.0.5", "224.0.0.1", "255.255.255.255"]
    assert [address for address in closed if permits(allow, address, "a.example.com")] == []


def test_a_private_range_does_not_open_the_metadata_inside_it():
    assert not any(permits(["fc00::/7", "100.64.0.0/10", "128.0.0.0/1"], address) for address in METADATA)
    assert all(permits([address], address) for address in METADATA)


def test_deny_wins():
    assert permits(["10.0.0.0/8"], "10.1.2.3")
    assert not permits(["10.1.2.3"], "10.1.2.3", deny=["10.0.0.0/8"])
    assert not permits(["10.1.2.3"], "::ffff:10.1.2.3", deny=["*:1-100"])
    assert not permits(["10.1.2.3", "a.example.com"], "10.1.2.3", "a.example.com", deny=["*.example.com"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" PyPI.org. ", "pypi.org"),
        ("*.Bücher.example:443", "*.xn--bcher-kva.example:443"),
        ("443", "*:443"),
        ("[FD00::1]:80-90", "[fd00::1]:80-90"),
        ("fd00::1", "fd00::1"),
        ("10.0.0.1/32", "10.0.0.1"),
    ],
)
def test_rules_as_people_type_them(typed, meant):
    assert str(parse_rule(typed)) == meant


@given(st.text("*.:[]/-0a1f9é ", max_size=12))
def test_a_rule_is_refused_or_means_the_same_when_written_out(text):
    try:
        rule = parse_rule(text)
    except InvalidError:
        return
    assert parse_rule(str(rule)) == rule


def test_what_is_held_back_says_nothing_of_the_secret():
    for guess in (b"abab-", b"abax-", b"zzzzz"):
        assert list(Mask([b"abab-key"]).feed(b"#" + guess)) == [b"#"]
    assert list(Mask([b"abab-key"]).feed(b'{"a": "abab"}')) == [b'{"a": "abab"}']


@given(st.lists(st.sampled_from([b"abab-key", b"abab", b"-ke", b"a", b"y", b"b-key"]), max_size=12), st.integers(1, 9))
def test_masking_does_not_depend_on_how_a_reply_is_cut(parts, size):
    data, mask = b"".join(parts), Mask([b"abab-key"])
    passed = b"".join(piece for start in range(0, len(data), size) for piece in mask.feed(data[start : start + size]))
    assert passed + mask.end() == data.replace(b"abab-key", b"********")
