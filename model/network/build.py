"""Chooses and builds the network that a config asks for."""

from ...core.config import Config, Model
from .builtin import BuiltInNetwork
from .custom import CustomNetwork
from .interface import Network
from .wrapped import WrappedNetwork

NETWORKS: tuple[type[Network], ...] = (CustomNetwork, WrappedNetwork, BuiltInNetwork)
"""The first that serves a config is taken."""


def network_class(model: Model) -> type[Network]:
    return next(kind for kind in NETWORKS if kind.serves(model))


def build_network(config: Config, device: str, source: bytes | None = None) -> Network:
    """On the `meta` device this takes no memory, and the result still knows its size and cost."""
    return network_class(config.model)(config, device, source).eval()
