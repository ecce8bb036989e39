"""Keeps responses in memory, so that a later request can continue one or refer to its items."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

MAX_BYTES = 128 * 2**20  # for each tenant
_OVERHEAD = 250  # what Python adds to a response's or an item's text, with its place in the tables


@dataclass(eq=False, slots=True)
class StoredResponse:
    """One turn, as JSON in ASCII. It holds only its own items: earlier turns' are in `previous`."""

    id: str
    previous: "StoredResponse | None" = field(repr=False)
    input: Sequence[str]
    output: Sequence[str]
    rest: str  # the response without its output
    named: Mapping[str, str]  # those of the items whose ids the server chose
    size: int = field(init=False)
    followers: int = 0  # the kept responses whose `previous` this is
    is_deleted: bool = False

    def __post_init__(self) -> None:
        self.size = 2 * _OVERHEAD + sum(len(text) + _OVERHEAD for text in (*self.input, *self.output, self.rest))

    def chain(self) -> Iterator["StoredResponse"]:
        """Yields this response, and then each earlier one of its conversation."""
        response: StoredResponse | None = self
        while response:
            yield response
            response = response.previous


class ResponseStore:
    """One tenant's responses, of which the least recently used go first. Any thread may use it.

    Using a response also uses all that it continues, earliest last. So a conversation loses its latest turns first, and
    any response that is kept can be continued. A deleted one is hidden at once, and goes with its last follower.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._owners: dict[str, StoredResponse] = {}  # by the ids of their items
        self._lock = threading.Lock()

    def put(self, response: StoredResponse) -> None:
        """Keeps a response, and brings back any turns before it that went while it ran."""
        if sum(each.size for each in response.chain()) > self.max_bytes:  # it would push all out, and then itself
            return
        with self._lock:
            for each in response.chain():
                if each.id in self._responses:
                    break
                self._add(each)
            self._use(response)
            while self.size > self.max_bytes:
                self._drop(next(iter(self._responses.values())))

    def get(self, id: str) -> StoredResponse | None:
        with self._lock:
            if (response := self._responses.get(id)) is None or response.is_deleted:
                return None
            self._use(response)
            return response

    def items(self, ids: Sequence[str]) -> dict[str, str]:
        """Returns the JSON of those of the items that are kept."""
        with self._lock:
            owners = {id: owner for id in ids if (owner := self._owners.get(id)) and not owner.is_deleted}
            for owner in dict.fromkeys(owners.values()):
                self._use(owner)
            return {id: owner.named[id] for id, owner in owners.items()}

    def delete(self, id: str) -> bool:
        with self._lock:
            if (response := self._responses.get(id)) is None or response.is_deleted:
                return False
            response.is_deleted = True
            if not response.followers:
                self._drop(response)
            return True

    def _use(self, response: StoredResponse) -> None:
        for each in response.chain():
            self._responses.move_to_end(each.id)

    def _add(self, response: StoredResponse) -> None:
        self._responses[response.id] = response
        self._owners |= dict.fromkeys(response.named, response)
        self.size += response.size
        if response.previous:
            response.previous.followers += 1

    def _drop(self, response: StoredResponse) -> None:
        """Drops a response that has no followers, and the deleted ones that were kept only for it."""
        for each in response.chain():
            if each is not response and (each.followers or not each.is_deleted):
                break
            del self._responses[each.id]
            for id in each.named:
                del self._owners[id]
            self.size -= each.size
            if each.previous:
                each.previous.followers -= 1


class ResponseStores:
    """A store for each tenant, so that none can read another's responses or push them out."""

    def __init__(self) -> None:
        self._stores: dict[str | None, ResponseStore] = {}

    def of(self, tenant: str | None) -> ResponseStore:
        return self._stores.get(tenant) or self._stores.setdefault(tenant, ResponseStore())
