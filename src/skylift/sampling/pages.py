"""The paged prefix cache: what earlier requests computed, kept for later ones that start with the same tokens.

A page holds the keys and values of `PAGE_SIZE` tokens, and is found by those tokens and the page before it. A request
copies its pages into the slots that it decodes from, so no page is ever in use and the least recently used can go.
Recurrent layers have no keys. For them a few pages carry a snapshot of the states at their end.
"""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch

from skylift.ops.recurrent import States

PAGE_SIZE = 8  # Attention never reads a page in place, so small pages cost nothing, and less is computed again.


class PageTable:
    """Which page holds which tokens. A page is always more recently used than those that follow it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._pages: dict[tuple[int, bytes], int] = {}  # by the page before and the tokens
        self._by_age: OrderedDict[int, tuple[int, bytes]] = OrderedDict()

    def match(self, keys: np.ndarray) -> list[int]:
        """The pages of the longest start of `keys` that is cached."""
        pages: list[int] = []
        for tokens in self._whole_pages(keys):
            if (page := self._pages.get((pages[-1] if pages else -1, tokens))) is None:
                break
            pages.append(page)
        self._touch(pages)
        return pages

    def insert(self, keys: np.ndarray) -> tuple[list[int], int]:
        """The pages of `keys`, and how many were there already. The caller must fill the others."""
        pages = self.match(keys)
        known = len(pages)
        for tokens in list(self._whole_pages(keys))[known:]:
            page = len(self._by_age)
            if page == self.capacity:
                page, evicted = self._by_age.popitem(last=False)
                del self._pages[evicted]
            self._by_age[page] = name = pages[-1] if pages else -1, tokens
            self._pages[name] = page
            pages.append(page)
        self._touch(pages)
        return pages, known

    def _whole_pages(self, keys: np.ndarray) -> Iterator[bytes]:
        count = min(len(keys) // PAGE_SIZE, self.capacity)
        return (row.tobytes() for row in keys[: count * PAGE_SIZE].reshape(count, PAGE_SIZE))

    def _touch(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._by_age.move_to_end(page)


def rows_of(pages: list[int]) -> np.ndarray:
    """Where the tokens of `pages` are in the tensors of a `PrefixCache`."""
    return (np.array(pages, dtype=np.int64)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()


class PrefixCache:
    def __init__(self, tokens: int, snapshots: int, preallocate: bool) -> None:
        """`snapshots` is 0 for a model without recurrent layers. Without `preallocate`, a CPU's memory is only taken
        as pages fill.
        """
        self.table, self.max_snapshots, self._preallocate = PageTable(tokens // PAGE_SIZE), snapshots, preallocate
        self._tensors: dict[int, list[torch.Tensor]] = {}  # by layer, each [tokens, KV heads, dim]
        self._routes: np.ndarray | None = None
        self.snapshots: OrderedDict[int, dict[int, States]] = OrderedDict()  # by page, and then by layer

    def lookup(self, keys: np.ndarray) -> tuple[list[int], int]:
        """The pages that a prefill of `keys` can start after, and how many tokens match, which may be more."""
        pages = self.table.match(keys[:-1])  # The last token has to run, for its logits.
        matched = len(pages) * PAGE_SIZE
        while self.max_snapshots and pages and pages[-1] not in self.snapshots:
            pages.pop()
        if self.max_snapshots and pages:
            self.snapshots.move_to_end(pages[-1])
        return pages, matched

    def insert(self, keys: np.ndarray) -> tuple[list[int], int]:
        pages, known = self.table.insert(keys)
        for page in pages[known:]:
            self.snapshots.pop(page, None)
        return pages, known

    def new_snapshot(self, page: int) -> dict[int, States]:
        """An empty one, for the layers to fill."""
        self.snapshots[page] = snapshot = dict[int, States]()
        if len(self.snapshots) > self.max_snapshots:
            self.snapshots.popitem(last=False)
        return snapshot

    def tensors(self, layer: int, like: list[torch.Tensor]) -> list[torch.Tensor]:
        """The layer's keys and values. `like` are some, as [..., KV heads, dim], for the first call to allocate by."""
        if layer not in self._tensors:
            tensors = [x.new_empty(self.table.capacity * PAGE_SIZE, *x.shape[-2:]) for x in like]
            self._tensors[layer] = [x.zero_() for x in tensors] if self._preallocate else tensors
        return self._tensors[layer]

    def routes(self, like: np.ndarray) -> np.ndarray:
        """[tokens, MoE layers, top k] the experts that each token chose."""
        if self._routes is None:
            self._routes = np.empty((self.table.capacity * PAGE_SIZE, *like.shape[1:]), like.dtype)
        return self._routes
