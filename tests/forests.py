"""Random samples with and without common prefixes."""

import numpy as np

from skylift.types import Sequence


def marked(generator, tokens):
    mask = generator.random(len(tokens)) < 0.7
    mask[-1], mask[0] = True, False
    return Sequence(np.asarray(tokens, dtype=np.int32), mask)


def unrelated(seed, lengths=(23, 2, 41, 9, 30, 17)):
    generator = np.random.default_rng(seed)
    return [marked(generator, generator.integers(2, 256, length)) for length in lengths]


def related(seed):
    """Three levels of branches, with a duplicate, a prefix of another, one-token branches and an unrelated one."""
    generator = np.random.default_rng(seed)

    def more(low, high):
        return list(generator.integers(2, 256, generator.integers(low, high + 1)))

    root, paths = more(8, 14), []
    for _ in range(2):
        middle = root + more(8, 12)
        for _ in range(generator.integers(1, 3)):
            inner = middle + more(1, 14)
            paths += [inner + more(1, 1), inner + more(1, 6)]
    paths += [paths[0], paths[1][: generator.integers(2, len(paths[1]))], root, root + more(1, 1), more(2, 20)]
    return [marked(generator, paths[index]) for index in generator.permutation(len(paths))]
