"""Classification of IP addresses for SSRF protection. No connection is opened."""

from hookctl.core.network import addresses

PRIVATE = ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "10.0.0.1", "172.31.0.1", "192.168.0.1", "100.64.0.1"]
UNIQUE_LOCAL = ["fc00::1", "fd12::1"]
LINK_LOCAL = ["169.254.0.1", "fe80::1", "::ffff:169.254.0.1"]
EMBEDDED_IPV4 = ["64:ff9b::7f00:1", "64:ff9b:1::1", "2002:7f00:1::", "::127.0.0.1", "2001::7f00:1"]
SPECIAL_PURPOSE = ["0.0.0.0", "::", "224.0.0.1", "ff02::1", "255.255.255.255", "192.0.2.1", "198.18.0.1", "2001:db8::1"]


def test_non_public_address_is_rejected_unless_required_network_is_allowed():
    for address in PRIVATE + UNIQUE_LOCAL + LINK_LOCAL + EMBEDDED_IPV4 + SPECIAL_PURPOSE:
        assert not addresses.is_allowed(address, ()), address
        network = addresses.get_required_network(address)
        assert addresses.is_allowed(address, addresses.parse_networks([network])), address


def test_private_keyword_allows_only_private_and_unique_local_ranges():
    all_addresses = PRIVATE + UNIQUE_LOCAL + LINK_LOCAL + EMBEDDED_IPV4 + SPECIAL_PURPOSE

    assert [
        address for address in all_addresses if addresses.is_allowed(address, ("private",))
    ] == PRIVATE + UNIQUE_LOCAL


def test_cidr_block_allows_only_its_own_addresses():
    assert addresses.is_allowed("10.1.255.255", ("10.1.0.0/16",))
    assert not addresses.is_allowed("10.2.0.0", ("10.1.0.0/16",))


def test_addresses_adjacent_to_private_ranges_are_public():
    adjacent_addresses = [
        "11.0.0.0",
        "172.15.255.255",
        "172.32.0.0",
        "100.63.255.255",
        "100.128.0.0",
        "2600::",
        "64:ff9b::b00:0",
    ]

    assert [address for address in adjacent_addresses if not addresses.is_allowed(address, ())] == []
