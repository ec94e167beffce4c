"""The names and addresses that the public authority may vouch for. No public website has one."""

from ipaddress import ip_address, ip_network

ANY_NODE = "edgesched.internal"  # in every node's certificate, for clients that reach it by some other name
# A constraint permits all names below it too, so a bare host name cannot be one: think of a node named "dev".
DOMAINS = ("local", "internal", "home.arpa", "lan", "localdomain")
_IPV4 = ("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16")
NETWORKS = tuple(map(ip_network, (*_IPV4, "::1/128", "fc00::/7", "fe80::/10")))
WHICH_VERIFY = (
    "A node's private addresses and HOST.local verify. Its bare host name does too, but not in a browser. A "
    f"client that must use any other name or address can check for the name {ANY_NODE} instead."
)


def is_local(host: str) -> bool:
    """Whether the authority may vouch for this name or address."""
    try:
        return any(ip_address(host) in network for network in NETWORKS)
    except ValueError:
        name = host.lower().removesuffix(".")
        return name == "localhost" or name.endswith(tuple(f".{domain}" for domain in DOMAINS))
