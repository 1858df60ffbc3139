"""Draw many candidates, and keep those on which wrong rules show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.vectors.case import Random, shows


class Pool(NamedTuple):
    """Candidates along the first axis: their operands, their right results, and those of each wrong rule."""

    operands: Sequence[np.ndarray]
    right: np.ndarray
    wrong: Mapping[str, np.ndarray]

    def hits(self) -> dict[str, np.ndarray]:
        """For the tie and each wrong rule, which candidates show it."""
        found = shows(self.right, self.wrong)
        return {name: unequal.reshape(len(unequal), -1).any(1) for name, unequal in found.items()}

    def take(self, chosen: np.ndarray) -> "Pool":
        wrong = {name: codes[chosen] for name, codes in self.wrong.items()}
        return Pool([x[chosen] for x in self.operands], self.right[chosen], wrong)


def worth(hits: Mapping[str, Any]) -> np.ndarray:
    """How many wrong rules show, with the tie above all the others together."""
    return sum((hit * (len(hits) if name == "tie" else 1) for name, hit in hits.items()), np.array(0))


def pick(pool: Pool, count: int, random: Random) -> Pool:
    """Up to half for the wrong rules, taken in turn, and the others at random; in a random order."""
    hits = [random.permutation(np.flatnonzero(hit))[: max(count // 16, 1)] for hit in pool.hits().values()]
    turns = sorted((turn, order, index) for order, found in enumerate(hits) for turn, index in enumerate(found))
    best = [int(np.argmax(worth(pool.hits())))]
    aimed = list(dict.fromkeys(best + [index for *_, index in turns]))[: max(count // 2, min(count, len(hits)))]
    others = random.permutation(np.setdiff1d(np.arange(len(pool.right)), aimed))[: count - len(aimed)]
    return pool.take(random.permutation(np.concatenate([aimed, others]).astype(np.int64)))


def best_of(attempts: int, draw: Callable[[], tuple[Pool, Any]], settle: int) -> tuple[Pool, Any]:
    """The draw that exposes most. It stops once every rule shows, or from `settle` attempts on once the tie does."""
    best, most = None, -1
    for attempt in range(1, attempts + 1):
        drawn = draw()
        shown = {name: hit.any() for name, hit in drawn[0].hits().items()}
        if worth(shown) > most:
            best, most, (tie, *rules) = drawn, int(worth(shown)), shown.values()
        if all(rules) or (tie and attempt >= settle):
            break
    assert best is not None
    return best
