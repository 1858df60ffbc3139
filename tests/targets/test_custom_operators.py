"""The detection post-processing and CIRCULAR_BUFFER, beyond the plain cases that `test_targets.py` runs."""

import dataclasses
import math

import jax
import numpy as np
import optax
import pytest
import runtimes
import trials
from cases.custom import add_buffer, add_custom, add_detection
from files import File, classifier
from flax import nnx
from oracles import assert_same

import jqsim as jq
from jqsim import formats
from jqsim.engine.model import contents
from jqsim.formats.tflite import writer
from jqsim.kernels.detection import decode

pytestmark = pytest.mark.usefixtures("runtimes_installed")

DRAWS = 40 if trials.EXHAUSTIVE else 2


def load(file, target="tflm"):
    return formats.read(file.bytes(), jq.target(target))


def bits(x):
    return np.asarray(x, np.float32).view(np.uint32)


def random_detector(draw):
    """Draws 0 and 1 are fast suppression with one class and with several for a box.

    Half of the rows have boxes on a grid, whose overlaps can equal the threshold. Most scores have an equal.
    """
    random, file, rows = np.random.RandomState(draw), File(), 40
    boxes, classes = random.randint(9, 40), random.randint(1 if draw > 1 else 6, 12)
    options = {
        "num_classes": classes,
        "max_detections": random.randint(1 if draw > 1 else 9, 30),
        "max_classes_per_detection": random.randint(2, 7) if draw % 4 == 1 or draw % 8 == 7 else 1,
        "use_regular_nms": draw % 4 > 1,
        "detections_per_class": random.randint(1, 9),
        "nms_score_threshold": 0.5,
        "nms_iou_threshold": random.choice([1 / 3, 0.25, 0.5]) if draw > 1 else 0.5,
        **{f"{axis}_scale": float(np.float32(random.uniform(3, 12))) for axis in "yxhw"},
    }
    encoded = random.normal(0, 3, (rows, 1, boxes, random.randint(4, 7))) * (np.arange(rows) % 2)[:, None, None, None]
    scores = random.randint(0, 6, (rows, 1, boxes, classes + random.randint(2))) / 8
    scores *= random.uniform(size=(rows, 1, boxes, 1)) < np.linspace(0, 1, rows)[:, None, None, None]
    anchors = np.concatenate([random.randint(0, 3, (boxes, 2)), 2 ** random.randint(1, 3, (boxes, 2))], 1) / 4
    operands = [file.input(encoded, "float32"), file.input(scores, "float32"), file.constant(anchors, "float32")]
    add_detection(file, operands, **options)
    return file, options


def written(outputs, options):
    """A runtime's outputs, with zeros for the entries that it does not write."""
    *lists, count = outputs
    entry, listed = np.arange(lists[1].shape[-1]), options["max_classes_per_detection"]
    used = entry < count[..., None]
    if not options.get("use_regular_nms"):
        used = (entry // listed < count[..., None]) & (entry % listed < options["num_classes"])
    return [np.where(used[..., None], lists[0], 0), *(np.where(used, x, 0) for x in lists[1:]), count]


def assert_same_bits(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_same(bits(a), bits(b).reshape(a.shape))


@pytest.mark.parametrize("draw", range(DRAWS))
def test_detections_on_random_shapes_and_options(draw):
    file, options = random_detector(draw)
    several = draw % 4 == 1
    found = load(file, "litert-ref" if several else "tflm")(*(x[:, 0] for x in file.rows))
    for runtime in ("litert-ref", "litert-xnnpack") + ("tflm",) * (not several):
        assert_same_bits(found, written(runtimes.run(runtime, file.bytes(), file.calls), options))
    assert found[3].min() == 0 < found[3].max()


def test_the_runtimes_would_expose_a_wrong_rule():
    """On the rows of the test above: boxes in float32, a stable sort of classes, and either threshold off by a bit."""

    def answer(draw, **changes):
        file, options = random_detector(draw)
        inputs = file.main["Operators"].pop()["Inputs"]
        add_detection(file, inputs, **options | changes)
        return file, written(runtimes.run("litert-ref", file.bytes(), file.calls), options)

    file, right = answer(0)
    for option, direction in (("nms_iou_threshold", 0), ("nms_score_threshold", 1)):
        _, wrong = answer(0, **{option: float(np.nextafter(np.float32(0.5), np.float32(direction)))})
        assert not np.array_equal(wrong[0], right[0])
    parts = contents(load(file))
    (node,) = parts.graph.nodes
    in_float32 = jax.jit(jax.vmap(node.op.references, (0, 0, None)))(*file.rows, parts.constants[node.inputs[2]])
    np.testing.assert_allclose(in_float32[0], right[0], atol=1e-5)
    assert not np.array_equal(in_float32[0], right[0])
    _, (_, classes, scores, _) = answer(1)
    tied = (scores[..., 0] == scores[..., 1]) & (scores[..., 0] > 0)
    assert (classes[..., 0] > classes[..., 1])[tied].any()


@pytest.mark.optimized
def test_boxes_are_decoded_as_in_float64():
    """The magnitudes range widely, and in a quarter of the rows the centre's two terms nearly cancel."""
    random, count = np.random.default_rng(0), 2**20 if DRAWS > 2 else 2**14
    divisors = np.float32([10, 3.7, 5, 0.9])
    encoded = np.float32(random.normal(size=(count, 4)) * 2.0 ** random.integers(-40, 4, (count, 4)))
    anchors = np.float32(random.normal(size=(count, 4)) * 2.0 ** random.integers(-30, 9, (count, 4)))
    encoded[::7, :3], anchors[::5, 0], encoded[1, 2:] = 0, 0, (1e30, -1e30)
    anchors[::4, :2] = -(encoded[:, :2] / divisors[:2] * anchors[:, 2:])[::4]
    quotients = np.float64(encoded) / divisors
    powers = np.vectorize(math.exp)(quotients[:, 2:].clip(max=700))
    with np.errstate(over="ignore"):
        centre = np.float32(quotients[:, :2] * anchors[:, 2:] + anchors[:, :2])
        half = np.float32(0.5 * powers * anchors[:, 2:])
    expected = np.concatenate([centre - half, centre + half], 1)
    normal = np.tile(np.all([(x == 0) | (abs(x) > 2.0**-100) for x in (centre, half)], 0), 2)
    assert normal.mean() > 0.99
    assert_same(bits(decode(encoded, anchors, divisors))[normal], bits(expected)[normal])


def test_only_litert_goes_on_with_a_flat_box():
    file, options = random_detector(0)
    file.rows[0][3, 0, 0, 2] = -999
    with pytest.raises(runtimes.Rejected):
        runtimes.run("tflm", file.bytes(), file.calls)
    with pytest.raises(jq.Error, match="row 3: a box has no area"):
        load(file)(*(x[:, 0] for x in file.rows))
    file, options = random_detector(1)
    file.rows[0][-1, 0, :, 2] = -999
    found = load(file, "litert-ref")(*(x[:, 0] for x in file.rows))
    assert_same_bits(found, written(runtimes.run("litert-ref", file.bytes(), file.calls), options))


def dense(file, x, shape, random):
    """A layer from the scale (0.02, 0) to the same."""
    depth = int(file.main["Tensors"][x]["Shape"][1:].prod())
    weights = file.constant(random.integers(-127, 128, (math.prod(shape), depth)), "int8", (0.003, 0))
    bias = file.constant(np.zeros(math.prod(shape)), "int32", (np.float32(0.02) * np.float32(0.003), 0))
    file.add("FULLY_CONNECTED", [x, weights, bias], flat := file.tensor((1, math.prod(shape)), "int8", (0.02, 0)))
    file.add("RESHAPE", [flat, file.constant(shape)], y := file.tensor(shape, "int8", (0.02, 0)))
    return y


def detector(**options):
    """An int8 detector in the converter's form, whose heads are dequantized for the post-processing."""
    file, random, heads = File(), np.random.default_rng(0), []
    x = file.input(random.integers(-99, 99, (8, 1, 6)), "int8", (0.02, 0))
    for name in ("head0", "head1"):
        codes = dense(file, x, (1, 9, 4), random)
        heads.append(file.tensor((1, 9, 4), "float32", name=name))
        file.add("DEQUANTIZE", [codes], heads[-1])
    add_detection(file, [*heads, file.constant(random.uniform(0.2, 0.8, (9, 4)), "float32")], **options)
    return file


def test_tflite_micro_is_refused_several_classes_for_a_box(tmp_path):
    with pytest.raises(jq.Error, match=r"several classes for a box.*litert-ref"):
        jq.load(detector(max_classes_per_detection=2).save(tmp_path / "m.tflite"))


def test_saving_gives_the_outputs_the_shapes_that_the_converter_leaves_out(tmp_path):
    file = detector(declared=False, use_regular_nms=True)
    with pytest.warns(UserWarning, match="outputs have no shapes") as warned:
        model = jq.load(file.save(tmp_path / "m.tflite"))
    expected = runtimes.run("litert-ref", file.bytes(), file.calls)
    assert len(warned) == 1 and [port.shape for port in model.outputs] == [y.shape[1:] for y in expected]
    jq.save(model, tmp_path / "m.jqsim")
    assert contents(formats.read((tmp_path / "m.jqsim").read_bytes(), None)).graph.nodes == contents(model).graph.nodes
    jq.save(model, tmp_path / "m.tflite")
    assert_same_bits(runtimes.run("tflm", (tmp_path / "m.tflite").read_bytes(), file.calls), expected)


def train(qat, loss, steps=20):
    """`loss` gives its terms, each of which must halve, and some outputs. Returns the frozen model and those."""
    optimizer = nnx.Optimizer(qat, optax.adam(0.01), wrt=nnx.Param)

    def total(qat):
        terms, outputs = loss(qat)
        return sum(terms), (terms, outputs)

    @nnx.jit
    def step(qat, optimizer):
        gradients, found = nnx.grad(total, has_aux=True)(qat)
        optimizer.update(qat, gradients)
        return found

    first = step(qat, optimizer)[0]
    for _ in range(steps):
        step(qat, optimizer)
    frozen = qat.freeze()
    last, outputs = step(qat, optimizer)
    assert (np.array(last) < np.array(first) / 2).all()
    return frozen, outputs


def test_a_detector_trains_through_its_heads_and_the_scores_that_it_chose():
    file = detector(use_regular_nms=True)
    model = load(file)
    names = ["head0", *(port.name for port in model.outputs)]

    def loss(qat):
        encoded, *outputs = qat.tensors(file.rows[0][:, 0] * 0.02, names=names).values()
        return (((outputs[2] - 1) ** 2).mean(), (encoded**2).mean()), outputs

    frozen, outputs = train(jq.prepare(model), loss)
    assert_same_bits(outputs, runtimes.run("tflm", writer.write(frozen), file.calls))


# By default, `test_fine_tuning.py` takes the operator forward and backward, which compiles in less time.
test_a_detector_trains_through_its_heads_and_the_scores_that_it_chose.__test__ = trials.EXHAUSTIVE


def test_inner_layers_of_a_trainable_model_are_the_frozen_ones_with_gradients():
    model, x = load(classifier()), np.float32(np.random.default_rng(0).normal(size=(8, 6)))

    def total(qat):
        head = qat.tensors(x, names="hidden")["hidden"]
        return head.sum(), head

    gradients, head = nnx.jit(nnx.grad(total, has_aux=True))(jq.prepare(model))
    codes = model.tensors(model.inputs[0].quantize(x), names="hidden")["hidden"]
    assert_same(head, jq.dequantize(codes, np.float32(0.02), -128))
    reached = [bool(np.any(gradient)) for gradient in jax.tree.leaves(gradients["weights"])]
    assert sum(reached) == 2 < len(reached)  # These are the weights and the bias of that layer.


def streaming(*buffers, calls=36):
    """Each buffer has its number of steps and its options. A layer reads it, and feeds the next."""
    file, random = File(), np.random.default_rng(0)
    x = file.input(random.integers(-128, 128, (calls, 1, 1, 2, 3)), "int8", (0.02, 0))
    for steps, options in buffers:
        x = dense(file, add_buffer(file, x, (1, steps, 2, 3), (0.02, 0), **options), (1, 1, 2, 3), random)
    return file


@pytest.mark.parametrize(
    ("buffers", "period"),
    [([(3, {"cycles_max": 2}), (4, {"cycles_max": 3}), (2, {"cycles_max": 1})], 6), ([(3, {}), (2, {}), (5, {})], 4)],
)
def test_buffers_with_strides(buffers, period, tmp_path):
    file = streaming(*buffers)
    with pytest.warns(UserWarning, match=f"last of every {period} calls"):
        model = jq.load(file.save(tmp_path / "m.tflite"))
    found = model.sequence(file.rows[0][:, 0])[0][period - 1 :: period]
    for data in (file.bytes(), writer.write(model), writer.write(dataclasses.replace(model, _source=None))):
        assert_same(found, runtimes.run("tflm", data, file.calls, sequence=True)[0][period - 1 :: period, 0])
    # The runtime would expose buffers that moved in every call.
    unstrided = streaming(*((steps, {"cycles_max": 1}) for steps, _ in buffers)).bytes()
    assert not np.array_equal(found, runtimes.run("tflm", unstrided, file.calls, True)[0][period - 1 :: period, 0])


def test_a_model_with_buffers_trains_across_calls():
    file = streaming((3, {"cycles_max": 2}), (2, {"cycles_max": 1}), calls=12)

    def loss(qat):
        y = qat.sequence(file.rows[0][:, 0] * 0.02)[0][1::2]
        return [(y**2).mean()], y

    frozen, y = train(jq.prepare(load(file)), loss)
    (expected,) = runtimes.run("tflm", writer.write(frozen), file.calls, sequence=True)
    assert_same(y, frozen.outputs[0].dequantize(expected[1::2, 0]))


def test_a_buffer_that_would_lose_its_steps_is_refused():
    file = File()
    x = file.input(np.zeros((1, 1, 1, 1, 3)), "int8", (1, 0))
    add_custom(file, "CIRCULAR_BUFFER", [x], [file.tensor((1, 4, 1, 3), "int8", (1, 0))], cycles_max=1)
    with pytest.raises(jq.Error, match="not a variable tensor"):
        load(file)
