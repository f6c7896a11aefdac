"""Times each exchange's dispatch and combine between the ranks of a job."""

import logging
from collections.abc import Iterator, Sequence

from jax.sharding import Mesh

from bridge.exchange import Exchange, choose_exchange, group, meshes
from bridge.tools.exchange_timing import BareExchange
from jax_moe.config import ModelConfig
from jax_moe.distributed.ranks import Ranks, ranks_of
from jax_moe.tools.bench import layer
from jax_moe.tools.bench.rows import ExchangeRow

logger = logging.getLogger(__name__)

_CALLS = 4


def microseconds(exchange: Exchange, config: ModelConfig, tokens: int, ranks: Ranks, combines: bool = True) -> float:
    """Time the exchange of this many evenly routed tokens from each rank."""
    bare = BareExchange(exchange, config.num_experts // exchange.ranks, combines)
    routes = layer.even_routes(config, tokens, seed=ranks.rank)[:_CALLS]
    time = layer.microseconds(bare, [None], routes, config.hidden_size, ranks)
    if time is None:
        raise RuntimeError(f"the exchange of {tokens} tokens ran out of memory")
    return time


def rows(config: ModelConfig, token_counts: Sequence[int], mesh: Mesh) -> Iterator[ExchangeRow]:
    """Yield a row for each exchange and count of tokens. All groups exchange at once, as they do under a model."""
    group_size = meshes.group_size(mesh)
    if group_size == 1:
        logger.warning("The exchanges are left out: in a group of one rank, no token travels")
        return
    meshes.check_experts_divide(config.num_experts, group_size)

    ranks = ranks_of(mesh)
    experts = config.num_experts // group_size
    hidden = config.hidden_size
    for name in ("deepep", "all_to_all"):
        try:
            exchange = choose_exchange(name, mesh, experts, hidden, "bfloat16")
        except (ValueError, ImportError) as error:
            logger.warning("The %s exchange is left out: %s", name, error)
            continue
        for tokens in token_counts:
            dispatch = microseconds(exchange, config, tokens, ranks, combines=False)
            both = microseconds(exchange, config, tokens, ranks)
            yield {
                "exchange": name,
                "ranks": group_size,
                "tokens_per_rank": tokens,
                "dispatch_us": dispatch,
                "combine_us": round(both - dispatch, 1),
                "captured": exchange.capturable,
                "shared_card": group.world().shares_a_card,
            }
