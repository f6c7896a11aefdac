"""The conversations of stored responses, which a later request continues or takes single items from."""

from collections.abc import Sequence

import msgspec

from jax_moe.server.errors import ApiError
from jax_moe.server.parsing.fields import MAX_BODY, parsed_bytes
from jax_moe.server.store import ResponseKey, ResponseStore
from jax_moe.text.chat import Message
from jax_moe.text.reply import Kind

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


def item_id(response_id: str, kind: Kind, index: int) -> str:
    """Return an id that contains the response's own, so that the store needs no index of items."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{index}"


def to_json(items: Sequence[Message]) -> bytes:
    return msgspec.json.encode([item.fields() for item in items])


class History:
    """Reads from the store for one request, up to as much as a body may hold."""

    def __init__(self, store: ResponseStore, owner: str) -> None:
        self.memory_bytes = 0  # The memory of the items that were returned so far.
        self._store = store
        self._owner = owner
        self._json_bytes = 0

    def conversation(self, response_id: str) -> list[Message]:
        """Return the items up to the end of that response, without its instructions."""
        param = "previous_response_id"
        return self._parse(self._store.get(ResponseKey(self._owner, response_id), param).conversation, param)

    def item(self, item_id: str, param: str) -> Message:
        prefix, *middle_and_index = item_id.split("_", 2)
        items = {}
        if prefix in _ID_PREFIXES.values() and len(middle_and_index) == 2:
            items = self._store.get(ResponseKey(self._owner, f"resp_{middle_and_index[0]}"), param).items
        if item_id not in items:
            raise ApiError(f"no stored response has the item {item_id!r:.80}", 404, param=param, code="item_not_found")
        return self._parse(items[item_id], param)[0]

    def _parse(self, items: bytes, param: str) -> list[Message]:
        self._json_bytes += len(items)
        if self._json_bytes > MAX_BODY:
            message = f"the conversation has grown past the limit of {MAX_BODY >> 20} MiB: send a shorter one as input"
            raise ApiError(message, param=param)

        self.memory_bytes += parsed_bytes(items)
        return msgspec.json.decode(items, type=list[Message])
