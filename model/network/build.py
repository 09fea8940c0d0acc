"""Chooses and builds the network that a config asks for.

A new kind of network is a subclass of `Network` with an entry in `NETWORKS`. The built-in one serves every config, so
it must come last.
"""

from ...core.config import Config, Model
from .builtin import BuiltInNetwork
from .custom import CustomNetwork
from .interface import Network
from .wrapped import WrappedNetwork

NETWORKS: tuple[type[Network], ...] = (CustomNetwork, WrappedNetwork, BuiltInNetwork)
"""A config gets the first class whose `serves` accepts it."""


def network_class(model: Model) -> type[Network]:
    return next(kind for kind in NETWORKS if kind.serves(model))


def build_network(config: Config, device: str, source: bytes | None = None) -> Network:
    """On the `meta` device this takes no memory, and the result still knows its size and cost."""
    return network_class(config.model)(config, device, source).eval()
