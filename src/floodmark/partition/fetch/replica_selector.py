"""Which brokers a consumer that names its rack may read from (KIP-392).

The leader sends it to a follower, and the follower serves it or sends it back. Both decide by the
metadata, so neither does while it cannot follow the store: the two might disagree for good, and
pass the consumer to and fro.
"""

from typing import NamedTuple

from floodmark.cluster.view import ClusterView
from floodmark.config.broker import RACK_AWARE_SELECTOR
from floodmark.partition.fetch.sessions import FetchSessionCache

#: A follower fetches twice a second, and gives up on its leader after two seconds at the soonest.
#: It stays in the ISR of an idle partition however long it is silent.
_SILENCE_MAX_S = 1.5


class RackView(NamedTuple):
    #: Whether this broker's followers serve the consumer.
    is_here: bool = False
    #: The brokers to which this one's leaders may send it.
    nodes: tuple[int, ...] = ()


def view_of_rack(
    view: ClusterView, sessions: FetchSessionCache, rack: str, listener: str
) -> RackView:
    if not view.is_following:
        return RackView()
    if rack == view.settings.broker_rack:
        return RackView(is_here=True)
    is_on = view.settings.replica_selector_class == RACK_AWARE_SELECTOR
    # A follower of release 0.1.0 serves no consumer.
    if not (is_on and view.image.is_upgraded):
        return RackView()
    brokers = view.image.brokers.values()
    nearby = (b for b in brokers if b.rack == rack and not b.stopping and b.address_on(listener))
    nodes = (b.node_id for b in nearby if sessions.has_fetched_lately(b.node_id, _SILENCE_MAX_S))
    return RackView(nodes=tuple(nodes))
