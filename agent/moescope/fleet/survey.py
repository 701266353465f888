"""Asks every agent of the fleet who it is. Only a person's command does that."""

from collections.abc import Iterable

from moescope.api.fleet import Card, Survey
from moescope.fleet.addresses import resolve
from moescope.fleet.peer import Peer, ask_twice


def survey(peers: Iterable[str], token: str, own_url: str | None = None) -> Survey:
    urls, unresolved = resolve(peers)
    asked = dict.fromkeys([own_url, *urls] if own_url else urls)
    cards, failures = ask_twice(asked, lambda url: Peer(url, token).call("GET", "fleet/card", Card))
    # Of an agent's addresses the last stays, which for the one that asks is the one that others know it by.
    by_agent = {card.id: url for url, card in cards.items()}
    return Survey({url: cards[url] for url in by_agent.values()}, unresolved | failures)


def name_of(url: str, card: Card | None = None) -> str:
    """In Kubernetes the host's name is the pod's."""
    address = url.removeprefix("http://")
    return f"{card.host} ({address})" if card else address
