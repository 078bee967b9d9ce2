"""SSRF protection: the IP addresses that an endpoint may connect to."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from hookctl.core.errors import InvalidInput

Address = IPv4Address | IPv6Address

LOOPBACK = ("127.0.0.0/8", "::1/128")
_PRIVATE_NETWORKS = (*LOOPBACK, "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
# Listed explicitly, because `ipaddress` varies between Python releases and classifies 6to4 and multicast as global.
_NON_PUBLIC_NETWORKS = (
    *_PRIVATE_NETWORKS,
    *("0.0.0.0/8", "169.254.0.0/16", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15"),
    *("198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
    *("::/3", "4000::/2", "8000::/1", "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"),
)
_NAT64_NETWORKS = ("64:ff9b::/96",)

_parse_address = lru_cache(maxsize=1024)(ip_address)  # a new endpoint's host is parsed for several checks
_parse_network = lru_cache(maxsize=1024)(ip_network)


def parse_networks(networks: Iterable[str]) -> tuple[str, ...]:
    """Normalize each of `networks` to `private` or a CIDR block. Raises InvalidInput for any other value."""
    try:
        return tuple(
            dict.fromkeys(
                network if network == "private" else str(ip_network(network, strict=False)) for network in networks
            )
        )
    except ValueError as error:
        raise InvalidInput(str(error), "give a block such as 10.0.0.0/8, or 'private'") from None


def parse_ip_literal(host: str) -> Address | None:
    try:
        return _parse_address(host)
    except ValueError:
        return None


def is_local(host: str) -> bool:
    address = parse_ip_literal(host)
    return host.rstrip(".") == "localhost" if address is None else _is_in_networks(address, LOOPBACK)


@lru_cache(maxsize=1024)
def resolve_static(host: str) -> tuple[str, ...]:
    """Return the addresses of a `host` that needs no DNS lookup: an IP literal, or `localhost` (RFC 6761)."""
    if parse_ip_literal(host):
        return (host,)
    return ("127.0.0.1", "::1") if f".{host}".rstrip(".").endswith(".localhost") else ()


@lru_cache(maxsize=4096)
def is_allowed(host: str, allowed_networks: tuple[str, ...]) -> bool:
    """Return whether the IP address `host` is public, or within one of `allowed_networks`."""
    address = _parse_unmapped_address(host)
    # On an IPv6-only network every IPv4 host has a NAT64 address, so check the embedded IPv4 address.
    effective_address = IPv4Address(address.packed[-4:]) if _is_in_networks(address, _NAT64_NETWORKS) else address
    allowed_blocks = [
        block for network in allowed_networks for block in (_PRIVATE_NETWORKS if network == "private" else [network])
    ]
    return not _is_in_networks(effective_address, _NON_PUBLIC_NETWORKS) or _is_in_networks(address, allowed_blocks)


def get_public_host(host: str, resolved: Iterable[str] = ()) -> str | None:
    """Return `host`, unless all its `resolved` addresses are private. A name that is not resolved counts as public."""
    known_addresses = resolved or resolve_static(host)
    return host if not known_addresses or any(is_allowed(address, ()) for address in known_addresses) else None


def check_literal(host: str, allowed_networks: tuple[str, ...], field: str) -> None:
    """Raise InvalidInput if `host` is an IP literal that is not allowed. A host name is checked after resolution."""
    if parse_ip_literal(host) and not is_allowed(host, allowed_networks):
        cause = f"{host} is not a public address"
        raise InvalidInput(cause, code="address_not_allowed", field=field, grant=get_required_network(host))


def get_required_network(host: str) -> str:
    """Return the `allow_network` value that would allow the IP address `host`."""
    address = _parse_unmapped_address(host)
    return "private" if _is_in_networks(address, _PRIVATE_NETWORKS) else str(ip_network(address))


def _parse_unmapped_address(host: str) -> Address:
    address = _parse_address(host)
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address


def _is_in_networks(address: Address, blocks: Iterable[str]) -> bool:
    return any(address in _parse_network(block) for block in blocks)
