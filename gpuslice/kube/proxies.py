"""Which proxy leads to the API server, by the rules of Go's httpproxy, which kubectl follows.

Python's own rules know no CIDRs, and send even loopback through the proxy.
"""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_WITH_PORT = re.compile(r"(?:\[(?P<bracketed>.*)\]|(?P<plain>[^:]*)):(?P<port>[^:]*)")


def proxy_for(url: str, environment: Mapping[str, str]) -> str | None:
    def variable(name: str) -> str:
        return environment.get(name.upper()) or environment.get(name, "")

    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    address = _address(host)
    proxy = variable(f"{parts.scheme}_proxy").strip()
    if not proxy or host == "localhost" or (address and address.is_loopback):
        return None
    entries = (each.strip().lower() for each in variable("no_proxy").split(","))
    if any(_exempts(entry, host, str(port)) for entry in entries):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, host: str, port: str) -> bool:
    """Tells whether an entry of NO_PROXY covers the server. A malformed one covers nothing."""
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        try:
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    if split := _WITH_PORT.fullmatch(entry):
        if split["port"] not in ("", port):
            return False
        entry = split["bracketed"] or split["plain"]
    if not entry:
        return False
    if address:
        return address == _address(entry)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return host == entry or host.endswith(f".{entry}")


def _address(host: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if address.version == 6 else address
