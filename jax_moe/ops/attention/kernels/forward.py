"""Attention over a pool, one tile at a time. Logits are in units of log2, which is what the hardware exponentiates."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_moe.ops.attention.tiles import Tile, Tiles
from jax_moe.ops.launch import Blocks, KernelCall

LOG2_E = tl.constexpr(math.log2(math.e))
NO_LOGIT = tl.constexpr(-1e30)  # Finite, so that a difference of two is not NaN.
_LARGEST_FLOAT16 = tl.constexpr(65504.0)
_TILE_FIELDS = tl.constexpr(len(Tile._fields))
# Programs beyond one for each full tile, for requests that do not fill their last, and for parts.
# If there are yet more tiles, each program takes several.
_SPARE_PROGRAMS = 160


class Tuning(NamedTuple):
    rows: int  # In a tile. A row is one query head of one token.
    keys: int  # That a tile reads at once.
    warps: int
    stages: int
    # Whether the keys that every row sees get a loop of their own, which has no masks and uses the copy engine.
    peels: bool
    registers: int | None = None  # The most that a thread may have. Fewer let more tiles run at once.
    # If given, every tile takes its keys in parts of this size, so that it gives the bits of one that is split.
    part: int | None = None

    def height(self, group: int) -> int:
        """Return the tokens in a tile."""
        return max(self.rows // group, 1)


def call(
    queries: jax.Array,
    pool: jax.Array,
    page_table: jax.Array | None,
    tiles: Tiles,
    sinks: jax.Array,
    window: int | None,
    tuning: Tuning,
) -> KernelCall:
    """Describe a launch that gives the result, the log-sum-exp if nothing is cached, and the partial results."""
    _, kv_heads, _, page_size, dim = pool.shape
    tokens, heads = len(queries), len(sinks)
    group = heads // kv_heads
    height = tuning.height(group)
    peels = tuning.peels and window is None
    has_blocks = peels and (page_table is None or page_size >= tuning.keys)
    table = tiles.table if page_table is None else page_table

    # A small batch may be all decodes, which have a tile each.
    programs = max(triton.cdiv(tokens, height), min(tokens, 1024)) + _SPARE_PROGRAMS
    return KernelCall(
        kernel=attend_tiles,
        inputs=[
            queries,
            pool,
            Blocks(pool, dim, (tuning.keys, dim)) if has_blocks else pool,
            table,
            tiles.table,
            sinks,
            len(tiles.table),
            table.shape[1],
            page_size,
        ],
        outputs=[
            jax.ShapeDtypeStruct(queries.shape, queries.dtype),
            jax.ShapeDtypeStruct((tokens if page_table is None else 1, heads), jnp.float32),
            jax.ShapeDtypeStruct((max(tiles.part_rows, 1), heads, dim), jnp.float32),
            jax.ShapeDtypeStruct((max(tiles.part_rows, 1), heads), jnp.float32),
        ],
        aliases={0: 0},
        grid=(min(programs, len(tiles.table)), kv_heads),
        warps=tuning.warps,
        stages=tuning.stages,
        registers=tuning.registers,
        constants={
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "DIM": dim,
            "ROWS": max(tuning.rows, triton.next_power_of_2(group)),
            "KEYS": tuning.keys,
            "PAGE": 0 if page_table is None else page_size,
            "WINDOW": window or 0,
            "PART": tuning.part or 0,
            "PEELS": peels,
            "HAS_BLOCKS": has_blocks,
            "HAS_PARTS": tiles.part_rows > 0,
            "SCALE": dim**-0.5 * LOG2_E.value,
        },
    )


@triton.jit
def attend_tiles(
    queries,
    pool,
    blocks,
    page_table,
    tiles,
    sinks,
    tile_count,
    table_width,
    page_size,
    out,
    lse,
    parts,
    part_lse,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    PART: tl.constexpr,
    PEELS: tl.constexpr,
    HAS_BLOCKS: tl.constexpr,
    HAS_PARTS: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Each program takes tiles for one key head. Its rows are the heads of that group, token after token."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(1)
    offset = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    lanes = tl.arange(0, DIM)

    index = tl.program_id(0)
    query_count = tl.load(tiles + index * _TILE_FIELDS)
    while tl.condition(query_count > 0, disable_licm=True):  # Hoisted values would take registers from the inner loops.
        tile = tiles + index * _TILE_FIELDS
        query_start = tl.load(tile + 1)
        first_position = tl.load(tile + 2)
        key_start = tl.load(tile + 3)
        key_end = tl.load(tile + 4)
        source = tl.load(tile + 5)
        first_part_row = tl.load(tile + 6)

        is_query = offset < query_count
        row = (query_start + offset).to(tl.int64) * HEADS + head
        q = tl.load(queries + row[:, None] * DIM + lanes, is_query[:, None], other=0.0)
        if pool.dtype.element_ty.is_fp8():  # It becomes float16 in a third of the instructions that bfloat16 takes.
            q = tl.clamp(q.to(tl.float32), -_LARGEST_FLOAT16, _LARGEST_FLOAT16, tl.PropagateNan.ALL).to(tl.float16)

        rows = (q, sinks + head, first_position, offset)
        pages = page_table + source * table_width if PAGE else source
        if PART:
            result = tl.zeros([ROWS, DIM], tl.float32)
            log_total = tl.full([ROWS], NO_LOGIT, tl.float32)
            for start in tl.range(key_start, key_end, PART, disable_licm=True):
                keys = (pool, blocks, pages, kv_head, page_size, start, tl.minimum(start + PART, key_end))
                own, own_lse = _attend(rows, keys, KV_HEADS, KEYS, PAGE, WINDOW, PEELS, HAS_BLOCKS, SCALE)
                result, log_total = add_part(result, log_total, own, own_lse)
        else:
            keys = (pool, blocks, pages, kv_head, page_size, key_start, key_end)
            result, log_total = _attend(rows, keys, KV_HEADS, KEYS, PAGE, WINDOW, PEELS, HAS_BLOCKS, SCALE)

        if HAS_PARTS and first_part_row >= 0:
            part_row = (first_part_row + offset) * HEADS + head
            tl.store(parts + part_row[:, None] * DIM + lanes, result, is_query[:, None])
            tl.store(part_lse + part_row, log_total, is_query)
        else:
            tl.store(out + row[:, None] * DIM + lanes, result.to(out.dtype.element_ty), is_query[:, None])
            if not PAGE:
                tl.store(lse + row, log_total, is_query)

        index += tl.num_programs(0)
        query_count = tl.load(tiles + index * _TILE_FIELDS, index < tile_count, other=0)


@triton.jit
def _attend(
    rows,
    keys,
    KV_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    PEELS: tl.constexpr,
    HAS_BLOCKS: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Return the rows' result over one run of keys, and its log-sum-exp."""
    q, sinks, first_position, offset = rows
    _, _, _, _, _, key_start, key_end = keys
    DIM: tl.constexpr = q.shape[1]

    # The sink is a key with no value. It belongs to the part that has the first query's first key.
    first_key = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    has_sink = key_start == first_key
    sink = tl.maximum(tl.load(sinks).to(tl.float32) * LOG2_E, NO_LOGIT)
    peak = tl.where(has_sink, sink, NO_LOGIT)
    total = tl.full([q.shape[0]], 1.0, tl.float32)
    sums = tl.zeros([q.shape[0], DIM], tl.float32)

    block = key_start // KEYS
    if PEELS:
        seen_by_all = tl.maximum(tl.minimum(first_position + 1, key_end) // KEYS, block)
        for each in range(block, seen_by_all):
            k, v = _load_whole(keys, each * KEYS, KV_HEADS, DIM, KEYS, PAGE, HAS_BLOCKS)
            peak, total, sums = _add_keys(tl.dot(q, k.to(q.dtype).T), v.to(q.dtype), peak, total, sums, SCALE)
        block = seen_by_all

    for each in tl.range(block, tl.cdiv(key_end, KEYS), num_stages=1 if PEELS else None):
        k, v = _load_masked(keys, each * KEYS, KV_HEADS, DIM, KEYS, PAGE)
        distance = (first_position + offset - each * KEYS)[:, None] - tl.arange(0, KEYS)
        is_seen = distance >= 0
        if WINDOW:
            is_seen &= distance < WINDOW
        logits = tl.where(is_seen, tl.dot(q, k.to(q.dtype).T), float("-inf"))
        peak, total, sums = _add_keys(logits, v.to(q.dtype), peak, total, sums, SCALE)
    return sums * (1 / total)[:, None], peak + tl.log2(total)


@triton.jit
def add_part(result, lse, part, part_lse):
    """Weigh the result so far and the next part by their log-sum-exp. If one has no keys, the other keeps its bits."""
    higher = tl.maximum(lse, part_lse)
    weight = tl.exp2(lse - higher)
    part_weight = tl.exp2(part_lse - higher)
    total = weight + part_weight
    mixed = tl.fma(result, weight[:, None], part * part_weight[:, None])
    return mixed * (1 / total)[:, None], higher + tl.log2(total)


@triton.jit
def _add_keys(logits, values, peak, total, sums, SCALE: tl.constexpr):
    """One step of the online softmax. `total` and `sums` are relative to `peak`, the largest logit so far."""
    higher = tl.maximum(peak, tl.max(logits, 1) * SCALE)
    weights = tl.exp2(tl.fma(logits, SCALE, -higher[:, None]))
    shrink = tl.exp2(peak - higher)
    total = tl.fma(total, shrink, tl.sum(weights, 1))
    return higher, total, tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])


@triton.jit
def _key_row(keys, position, is_used, KV_HEADS: tl.constexpr, PAGE: tl.constexpr):
    """Find a position's key among the pool's rows. Its value is `page_size` rows further."""
    _, _, pages, kv_head, page_size, _, _ = keys
    if PAGE:
        page = tl.load(pages + position // PAGE) if is_used is None else tl.load(pages + position // PAGE, is_used, 0)
        return (page * KV_HEADS + kv_head) * (2 * PAGE) + position % PAGE
    else:
        return kv_head * 2 * page_size + pages + position


@triton.jit
def _load_whole(
    keys,
    start,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_BLOCKS: tl.constexpr,
):
    _, blocks, _, _, page_size, _, _ = keys
    if HAS_BLOCKS:
        row = _key_row(keys, start, None, KV_HEADS, PAGE)
        return blocks.load([row, 0]), blocks.load([row + page_size, 0])
    else:
        return _load_masked(keys, start, KV_HEADS, DIM, KEYS, PAGE)


@triton.jit
def _load_masked(keys, start, KV_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr):
    """Load keys and values, with zero outside the tile. A slot there may hold NaN, which no weight would silence."""
    pool, _, _, _, page_size, key_start, key_end = keys
    position = start + tl.arange(0, KEYS)
    is_used = (position >= key_start) & (position < key_end)
    if PAGE > 0 and PAGE < KEYS:
        first = _key_row(keys, position, is_used, KV_HEADS, PAGE).to(tl.int64)[:, None] * DIM
        pointers = pool + first + tl.arange(0, DIM)
    else:
        first = _key_row(keys, start, None, KV_HEADS, PAGE).to(tl.int64) * DIM
        pointers = pool + first + (tl.arange(0, KEYS)[:, None] * DIM + tl.arange(0, DIM))
    values = pointers + (PAGE if PAGE else page_size) * DIM
    return tl.load(pointers, is_used[:, None], other=0.0), tl.load(values, is_used[:, None], other=0.0)
