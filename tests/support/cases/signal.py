"""TFLite Micro's Signal operators. `d` draws their options, which by default are always the same."""

import numpy as np

from cases.custom import add_custom
from cases.trial import case
from jqsim.formats.tflite.schema import enum_value

CALLS = 9


def fed(t, shape, dtype):
    """Values of every magnitude, with both extremes. One seed in three has many, as clipped sound does."""
    shape = (CALLS, *shape)
    if dtype == "float32":
        return t.input(t.random.uniform(-200, 200, shape), dtype)
    limits = np.iinfo(dtype)
    shifts = t.random.randint(limits.bits, size=shape if t.seed % 2 else (CALLS, *[1] * (len(shape) - 1)))
    values = t.random.randint(limits.min, limits.max, shape, dtype) >> shifts.astype(dtype)
    for extreme in (limits.min, limits.max):
        values[t.random.rand(*shape) < (0.2 if t.seed % 3 == 1 else 0.5 / values[0].size)] = extreme
    return t.input(values, dtype)


def signal_case(kind):
    def register(function):
        case(kind)(lambda t, draw=0: function(t, np.random.RandomState(draw)))

    return register


def add(t, name, inputs, *outputs, **options):
    add_custom(t, f"Signal{name}", inputs, [t.tensor(*output) for output in outputs], **options)


def whole(d, low, high):
    return int(d.randint(low, high + 1))


def outer(d):
    return [(2,), (), (1,), (2, 3)][d.randint(4)]


def typed(t):
    return {"T": enum_value("TensorType", t.x.upper())}


@signal_case("framer")
def framer(t, d):
    """The runtime writes no frame before it is whole, so the first draw, which `test_targets.py` compares, prefills."""
    rows, prefill, step, count = outer(d), bool(d.randint(2)), whole(d, 1, 9), whole(d, 1, 3)
    size = whole(d, step if prefill else 1, 19)
    outputs = ((*rows, count, size), "int16"), ((), "bool")
    add(
        t,
        "Framer",
        [fed(t, (*rows, count * step), "int16")],
        *outputs,
        frame_size=size,
        frame_step=step,
        prefill=prefill,
    )


@signal_case("overlap_add")
def overlap_add(t, d):
    rows, count, size = outer(d), whole(d, 1, 4), whole(d, 2, 19)
    step = whole(d, 1, size)
    add(t, "OverlapAdd", [fed(t, (*rows, count, size), t.x)], ((*rows, count * step), t.x), frame_step=step, **typed(t))


@signal_case("delay")
def delay(t, d):
    shape = (*outer(d), whole(d, 1, 19))
    add(t, "Delay", [fed(t, shape, "int16")], (shape, "int16"), delay_length=whole(d, 0, 30))


@signal_case("stacker")
def stacker(t, d):
    """The first draw has no context on the right, so that its first call already writes a stack."""
    right, left, channels = whole(d, 0, 3), whole(d, 0, 3), whole(d, 1, 9)
    frames = left + 1 + right
    options = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": whole(d, 1, frames)}
    outputs = ((frames * channels,), "int16"), ((), "bool")
    add(t, "Stacker", [fed(t, (channels,), "int16")], *outputs, num_channels=channels, **options)


@signal_case("window")
def window(t, d):
    shape = (*outer(d), whole(d, 1, 99))
    weights = t.constant(t.codes(shape[-1:], "int16"), "int16")
    add(t, "Window", [fed(t, shape, "int16"), weights], (shape, "int16"), shift=whole(d, 0, 17))


@signal_case("fft_auto_scale")
def fft_auto_scale(t, d):
    shape = (whole(d, 1, 16),)
    add(t, "FftAutoScale", [fed(t, shape, "int16")], (shape, "int16"), ((), "int32"))


def fft_length(d):
    return [24, 4, 6, 8, 10, 16, 18, 30, 50, 64, 120, 256, 400, 512, 1024, 36][d.randint(16) ^ 12]


@signal_case("rfft")
def rfft(t, d):
    length, rows = fft_length(d), outer(d)
    x = fed(t, (*rows, length - whole(d, 0, 3)), t.x)
    add(t, "Rfft", [x], ((*rows, length + 2), t.x), fft_length=length, **typed(t))


@signal_case("irfft")
def irfft(t, d):
    length, rows = fft_length(d), outer(d)
    add(t, "Irfft", [fed(t, (*rows, length + 2), t.x)], ((*rows, length), t.x), fft_length=length, **typed(t))


@signal_case("energy")
def energy(t, d):
    start, spare, bins = whole(d, 0, 3), whole(d, 0, 2), whole(d, 6, 99)
    spare *= bool(start)  # The first draw has all the bins, since the runtime does not write the others.
    add(t, "Energy", [fed(t, (2 * bins,), "int16")], ((bins,), "uint32"), start_index=start, end_index=bins - spare)


@signal_case("filter_bank")
def filter_bank(t, d):
    channels, bins, count = whole(d, 1, 19), whole(d, 9, 99), whole(d, 9, 99)
    widths = t.random.randint(0, 9, channels + 1)
    tables = [t.codes((count,), "int16"), t.codes((count,), "int16")]
    tables += [t.random.randint(size + 1 - widths) for size in (bins, count)]
    operands = [fed(t, (bins,), "uint32"), *(t.constant(table, "int16") for table in (*tables, widths))]
    add(t, "FilterBank", operands, ((channels,), "uint64"), num_channels=channels)


@signal_case("filter_bank_square_root")
def square_root(t, d):
    """The first values lie on both sides of a tie, and at the two places where the root does not round up."""
    shape = (whole(d, 9, 99),)
    x, root = fed(t, shape, "uint64"), int(t.random.randint(2**31)) >> t.random.randint(31)
    t.rows[0][:, :6] = np.uint64([root**2 + root, root**2 + root + 1, 2**32 - 1, 2**32, 2**64 - 1, 0])
    bits = t.input([0, *t.random.randint(16, size=CALLS - 1)], "int32")
    add(t, "FilterBankSquareRoot", [x, bits], (shape, "uint32"))


@signal_case("spectral_subtraction")
def spectral_subtraction(t, d):
    channels, bits = whole(d, 1, 41), whole(d, 8, 16)
    even, odd, least = (whole(d, 0, 2**bits) for _ in range(3))
    options = {
        "num_channels": channels,
        "smoothing": even,
        "one_minus_smoothing": 2**bits - even,
        "alternate_smoothing": odd,
        "alternate_one_minus_smoothing": 2**bits - odd,
        "smoothing_bits": whole(d, 0, 12),
        "min_signal_remaining": least // 4,
        "clamping": bool(d.randint(2)),
        "spectral_subtraction_bits": bits,
    }
    add(t, "FilterBankSpectralSubtraction", [fed(t, (channels,), "uint32")], *[((channels,), "uint32")] * 2, **options)


@signal_case("pcan")
def pcan(t, d):
    shape = (whole(d, 1, 99),)
    operands = [fed(t, shape, "uint32"), fed(t, shape, "uint32"), t.constant(t.codes((125,), "int16"), "int16")]
    add(t, "PCAN", operands, (shape, "uint32"), snr_shift=whole(d, 0, 20))


@signal_case("filter_bank_log")
def filter_bank_log(t, d):
    shape, options = (whole(d, 99, 999),), {"output_scale": whole(d, 1, 3000), "input_correction_bits": whole(d, 0, 5)}
    add(t, "FilterBankLog", [fed(t, shape, "uint32")], (shape, "int16"), **options)
