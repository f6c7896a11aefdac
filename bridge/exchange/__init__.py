"""Moving tokens between ranks, and the process groups that carry them."""

from bridge.exchange import group, meshes, rendezvous
from bridge.exchange.base import Exchange
from bridge.exchange.channel import Channel, Round
from bridge.exchange.select import choose_exchange

__all__ = ["Channel", "Exchange", "Round", "choose_exchange", "group", "meshes", "rendezvous"]
