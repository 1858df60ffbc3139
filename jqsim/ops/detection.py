"""The post-processing of an SSD detector: decode the boxes, and keep the best of those that overlap."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Op, Role, Site
from jqsim.ir.tensor import Shape, Tensor
from jqsim.numerics import ieee, partial_sort
from jqsim.numerics.fusion import rounded

_LAST = 1 - 2**31  # This is below the rank of any score.


@dataclasses.dataclass(frozen=True)
class Detect(Op):
    """The operands are each anchor's encoded box and class scores, and the anchors as (y, x, height, width).

    The outputs are float32: the boxes as (top, left, bottom, right), their classes, their scores, and their number.
    The entries after that number are 0, where a runtime may leave whatever its memory held. Gradients reach the boxes
    and the scores that were chosen.

    Attributes:
        classes: How many there are, without a background class in front of them.
        divisors: What an encoded y, x, height and width are divided by.
        regular: Whether boxes compete within each class. If not, all compete by their best class.
        classes_per_box: How many of its best classes a box is listed with, if not `regular`.
        boxes_per_class: How many boxes a class may have, if `regular`.
        declared: Whether the file gives the outputs' shapes, which the converter may leave to the runtime.
    """

    kind = "detect"
    roles = (Role.DATA, Role.DATA, Role.INDEX)
    failure = "a box has no area or is not finite, or a score is not finite"
    classes: int
    detections: int
    least_score: float
    most_overlap: float
    divisors: tuple[float, float, float, float]
    regular: bool = False
    classes_per_box: int = 1
    boxes_per_class: int = 100
    declared: bool = True

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        encoded, scores, anchors = inputs
        fits = len(encoded) == len(scores) == 3 and anchors[1:] == (4,) and encoded[2] >= 4
        require(fits and encoded[:2] == scores[:2] == (1, anchors[0]), "its boxes, scores and anchors do not match")
        require(scores[2] - self.classes in (0, 1), f"it has {self.classes} classes, but {scores[2]} scores for a box")
        counts = self.classes, self.detections, self.classes_per_box, self.boxes_per_class if self.regular else 1
        require(min(counts) > 0, "its numbers of classes and detections must be positive")
        require(0 < self.most_overlap <= 1, "its threshold of overlap must be above 0 and at most 1")
        require(all(2.0**-126 <= divisor < 2.0**127 for divisor in self.divisors), "its box scales must be positive")
        entries = self.detections * self.classes_per_box
        return (1, entries, 4), (1, entries), (1, entries), (1,)

    def check(self, site: Site) -> None:
        require(site.operands[0].dtype == site.operands[2].dtype, "its boxes and anchors must have one type")
        for tensor in site.operands:
            require(tensor.scaled or tensor.dtype == "float32", f"{tensor.name!r} has no scale")

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"several classes for a box": not self.regular and self.classes_per_box > 1}

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        encoded, anchors = inputs[0][0, :, :4] / jnp.float32(self.divisors), lax.stop_gradient(inputs[2])
        centres = encoded[:, :2] * anchors[:, 2:] + anchors[:, :2]
        halves = 0.5 * jnp.exp(encoded[:, 2:]) * anchors[:, 2:]
        return self.choose(jnp.concatenate([centres - halves, centres + halves], 1), inputs[1])

    def choose(self, corners: Array, scores: Array) -> tuple[Array, ...]:
        """The outputs, from the corners of each anchor's box."""
        scores = scores[0, :, -self.classes :]
        choose = self._by_class if self.regular else self._by_best_class
        anchors, classes, found, count = choose(lax.stop_gradient(corners), _ranks(scores))
        spare = self.detections * self.classes_per_box - len(anchors)
        anchors, classes, found = (jnp.pad(x, (0, spare))[None] for x in (anchors, classes, found))
        return (
            jnp.where(found[..., None], corners[anchors], 0),
            jnp.where(found, classes, 0).astype(jnp.float32),
            jnp.where(found, scores[anchors, classes], 0),
            count[None].astype(jnp.float32),
        )

    def _by_best_class(self, corners: Array, ranks: Array) -> tuple[Array, ...]:
        """For each entry of the outputs its anchor, its class and whether it is used, and then the number of boxes."""
        anchors, found = self._suppress(corners, ranks.max(1), self.detections)
        listed = min(self.classes_per_box, self.classes)
        classes = jax.vmap(lambda row: partial_sort.largest(row, listed))(ranks[anchors])
        classes = jnp.pad(classes, [(0, 0), (0, self.classes_per_box - listed)])
        used = found[:, None] & (jnp.arange(self.classes_per_box) < listed)
        return anchors.repeat(self.classes_per_box), classes.ravel(), used.ravel(), found.sum()

    def _by_class(self, corners: Array, ranks: Array) -> tuple[Array, ...]:
        """As `_by_best_class`. Among equal scores, the lower class comes first."""
        most = min(self.boxes_per_class, self.detections)
        anchors, found = jax.vmap(lambda column: self._suppress(corners, column, most))(ranks.T)
        kept = jnp.where(found, jnp.take_along_axis(ranks.T, anchors, 1), _LAST)
        best = jnp.argsort(-kept.ravel(), stable=True)[: self.detections].astype(jnp.int32)
        return anchors.ravel()[best], best // anchors.shape[1], found.ravel()[best], found.ravel()[best].sum()

    def _suppress(self, corners: Array, ranks: Array, most: int) -> tuple[Array, Array]:
        """Take the best box that is left, and drop those that overlap it. Returns the anchors, and which are real."""

        def take(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            best = jnp.argmax(jnp.where(left, ranks, _LAST)).astype(jnp.int32)
            dropped = (_overlap(corners[best], corners) > self.most_overlap) | (jnp.arange(len(left)) == best)
            return left & ~dropped, (best, left[best])

        return lax.scan(take, ranks >= _ranks(jnp.float32(self.least_score)), length=min(most, len(ranks)))[1]


def _ranks(scores: Array) -> Array:
    """Integers that compare as these floats do. Unlike the floats, they do so on every device, denormals included."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(scores), jnp.int32)
    return jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _area(low: Array, high: Array) -> Array:
    sides = jnp.maximum(high - low, 0)
    return rounded(sides[..., 0] * sides[..., 1])


def _overlap(box: Array, others: Array) -> Array:
    """The intersection over the union. It is 0 or NaN, and so exceeds no threshold, if a box has no area."""
    shared = _area(jnp.maximum(box[:2], others[:, :2]), jnp.minimum(box[2:], others[:, 2:]))
    return ieee.divide(shared, _area(box[:2], box[2:]) + _area(others[:, :2], others[:, 2:]) - shared)
