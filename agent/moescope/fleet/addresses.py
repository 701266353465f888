"""The addresses that the setting `peers` stands for."""

import socket
from collections.abc import Iterable


def resolve(peers: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """The URL of each address of each HOST:PORT, and why the others have none. It may wait for a name server."""
    urls, failures = dict[str, None](), {}
    for peer in peers:
        host, _, port = peer.rpartition(":")
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            failures[peer] = f"the name has no address ({getattr(error, 'strerror', error)})"
            continue
        # A name with both kinds has each agent twice, and an agent listens on IPv4 unless it is told otherwise.
        hosts = [address[0] for family, *_, address in found if family == socket.AF_INET]
        hosts = hosts or [f"[{address[0]}]" for *_, address in found]
        urls |= dict.fromkeys(f"http://{each}:{port}" for each in hosts)
    return list(urls), failures
