"""Moving tokens between ranks, and the process groups that carry them."""

from bridge.exchange import group, rendezvous
from bridge.exchange.base import Exchange
from bridge.exchange.group import check_divides
from bridge.exchange.select import choose_exchange

__all__ = ["Exchange", "check_divides", "choose_exchange", "group", "rendezvous"]
