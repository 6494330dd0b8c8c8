"""The order of samples: a pure function of the seed and the position, so any position is reached at once."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from skylift.data.mixture import Mixture, Phase
from skylift.types import Sample


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class ConcatSamples:
    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    @property
    def first_media(self) -> np.ndarray | None:
        """For each sample a number that it shares with those that have the same first media item, or -1."""
        own: list[Any] = [getattr(part, "first_media", None) for part in self._parts]
        if all(numbers is None for numbers in own):
            return None
        own = [np.full(len(part), -1) if x is None else x for part, x in zip(self._parts, own, strict=True)]
        return np.concatenate([np.where(x < 0, x, x * len(own) + number) for number, x in enumerate(own)])


def permuted(index: int, size: int, key: str) -> int:
    """Entry `index` of a shuffle of range(size), without building it: a Feistel network with cycle walking."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half)
        for round_number in range(8):
            digest = hashlib.blake2b(f"{key}/{round_number}/{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) % (1 << half)
        index = left << half | right
        if index < size:
            return index


def _hashed(numbers: np.ndarray, key: str) -> np.ndarray:
    """SplitMix64's finaliser. NumPy's own shuffles may change between versions, which would break a resume."""
    x = numbers.astype(np.uint64) + np.frombuffer(hashlib.blake2b(key.encode(), digest_size=8).digest(), "<u8")
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


def shuffle_by_media(first_media: np.ndarray, key: str) -> np.ndarray:
    """A shuffle in which samples with the same media item are adjacent, so that a step encodes it only once."""
    samples = np.arange(len(first_media))
    groups = np.where(first_media < 0, 2 * samples, 2 * first_media + 1)
    return np.lexsort([_hashed(samples, f"{key}/within"), _hashed(groups, key)])


class SampleOrder:
    """An endless weighted mixture of the sources. A source's samples repeat only after all of them have been drawn."""

    def __init__(
        self, sources: Sequence[Samples], weights: Sequence[float], seed: int, shuffle: bool, together: bool = False
    ) -> None:
        """Without `weights`, the sources are shuffled as one."""
        self._sources = sources if weights else [ConcatSamples(sources)]
        self.weights = tuple(weights) or (1,)
        self.mixture = Mixture(Phase.of(0, self.weights, [0] * len(self._sources)))
        self.numbers = list(range(len(self._sources)))  # which seed each source's shuffle. A fork keeps its parent's.
        self._seed, self._shuffle = seed, shuffle
        self._media: list[Any] = [getattr(x, "first_media", None) if together else None for x in self._sources]
        self._shuffle_by_media = lru_cache(2 * len(sources))(
            lambda index, key: shuffle_by_media(self._media[index], key)
        )
        self.epoch = sum(map(len, sources))

    def samples(self, start: int, count: int) -> list[Sample]:
        result = []
        for source, draw in self.mixture.draws(start, start + count):
            size = len(self._sources[source])
            epoch, index = divmod(draw, size)
            if self._shuffle:
                key, text_only = f"{self._seed}/{self.numbers[source]}/{epoch}", self._media[source] is None
                index = permuted(index, size, key) if text_only else int(self._shuffle_by_media(source, key)[index])
            result.append(self._sources[source][index])
        return result
