"""Finding the address at which other nodes reach this one, without trusting what its host name resolves to.

Debian and many containers resolve a node's own name to loopback. Gloo and torchrun would then announce loopback.

python -m fastnoisy.distributed.network HOST[:PORT]      prints torchrun's --rdzv-endpoint and --local-addr
"""

import ipaddress
import json
import os
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from torch.distributed import Store

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_RENDEZVOUS_PORT = 29400
"""torchrun's default."""


class Route(NamedTuple):
    source: str
    destination: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.source).is_loopback

    @property
    def ends_here(self) -> bool:
        return self.is_loopback or self.source == self.destination


def route_to(host: str) -> Route | None:
    """Look a host up in the routing table. Connecting a UDP socket does that, and sends nothing."""
    try:
        candidates = socket.getaddrinfo(host, _RENDEZVOUS_PORT, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, address in candidates:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return Route(probe.getsockname()[0], str(address[0]))
    return None


def choose_gloo_interface(store: "Store", rank: int, size: int) -> None:
    """Where a node's name is not its address, make each rank use the interface that leads to the other nodes.

    Every rank makes this call, before it starts a process group. An interface that the user has named is kept.
    """
    to_master = route_to(os.environ["MASTER_ADDR"])
    address = None if to_master is None or to_master.is_loopback else to_master.source
    store.set(f"address/{rank}", json.dumps({"address": address, "name_is_usable": _name_is_usable()}))
    if rank == 0:
        reports = [json.loads(store.get(f"address/{other}")) for other in range(size)]
        addresses = [report["address"] for report in reports if report["address"]]
        is_needed = addresses and not all(report["name_is_usable"] for report in reports)
        store.set("peer", addresses[0] if is_needed else "")
    if not (peer := store.get("peer").decode()):
        return
    # The master's own node may reach the master over loopback, so it takes its route to another node.
    if address is None and (to_peer := route_to(peer)):
        address = to_peer.source
    if address and (interface := _interface_with(address)):
        os.environ.setdefault(GLOO_INTERFACE, interface)


def _name_is_usable() -> bool:
    """Return whether Gloo's own choice, the host name's address, is one of this node that others can reach."""
    route = route_to(socket.gethostname())
    return route is not None and route.ends_here and not route.is_loopback


def _interface_with(address: str) -> str | None:
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):  # IPv6 may have a zone after %
            return name
    return None


def rendezvous_addresses(endpoint: str) -> tuple[str, str]:
    """Return the endpoint that this node's torchrun should use, and the address that it should announce."""
    parts = urlsplit(f"//{endpoint}")
    host = parts.hostname or ""
    route = route_to(host)
    if route is None:  # the name may not be published yet, and torchrun waits for it
        return endpoint, socket.gethostname()
    if route.ends_here:  # torchrun hosts the rendezvous only if it recognises the endpoint, as it does loopback
        return f"127.0.0.1:{parts.port or _RENDEZVOUS_PORT}", host
    return endpoint, route.source


if __name__ == "__main__":
    print(*rendezvous_addresses(sys.argv[1]))
