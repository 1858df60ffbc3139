"""Draw many candidate inputs, and keep those on which wrong rounding rules give other outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.vectors.case import Random, exposing


class Candidates(NamedTuple):
    """Candidates along the first axis, with their operands, their right results and each wrong rule's results."""

    operands: Sequence[np.ndarray]
    right: np.ndarray
    wrong: Mapping[str, np.ndarray]

    def hits(self) -> dict[str, np.ndarray]:
        """Return which candidates expose the tie, and which expose each wrong rule."""
        found = exposing(self.right, self.wrong)
        return {name: unequal.reshape(len(unequal), -1).any(1) for name, unequal in found.items()}

    def take(self, chosen: np.ndarray) -> "Candidates":
        wrong = {name: codes[chosen] for name, codes in self.wrong.items()}
        return Candidates([x[chosen] for x in self.operands], self.right[chosen], wrong)


def worth(hits: Mapping[str, Any]) -> np.ndarray:
    """Score by the number of wrong rules exposed. Exposing the tie outweighs all the others together."""
    return sum((hit * (len(hits) if name == "tie" else 1) for name, hit in hits.items()), np.array(0))


def pick(pool: Candidates, count: int, random: Random) -> Candidates:
    """Pick `count` candidates in a random order.

    Up to half are chosen to expose the wrong rules in turn, and the others at random.
    """
    hits = [random.permutation(np.flatnonzero(hit))[: max(count // 16, 1)] for hit in pool.hits().values()]
    turns = sorted((turn, order, index) for order, found in enumerate(hits) for turn, index in enumerate(found))
    best = [int(np.argmax(worth(pool.hits())))]
    aimed = list(dict.fromkeys(best + [index for *_, index in turns]))[: max(count // 2, min(count, len(hits)))]
    others = random.permutation(np.setdiff1d(np.arange(len(pool.right)), aimed))[: count - len(aimed)]
    return pool.take(random.permutation(np.concatenate([aimed, others]).astype(np.int64)))


def best_of(attempts: int, draw: Callable[[], tuple[Candidates, Any]], settle: int) -> tuple[Candidates, Any]:
    """Return the draw that exposes the most wrong rules.

    The search stops once every rule is exposed, or after `settle` attempts if the tie is exposed.
    """
    best, most = None, -1
    for attempt in range(1, attempts + 1):
        drawn = draw()
        shown = {name: hit.any() for name, hit in drawn[0].hits().items()}
        if worth(shown) > most:
            best, most = drawn, int(worth(shown))
            tie, *rules = shown.values()
        if all(rules) or (tie and attempt >= settle):
            break
    assert best is not None
    return best
