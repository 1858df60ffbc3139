"""TFLite Micro's Signal operators, from which an audio front end is built. They compute on plain integers.

They have no float function, as nothing trains through them. Those with state keep it inside the kernel, so a file has
no tensor for it.
"""

import dataclasses
import math

from jqsim.errors import require
from jqsim.ir.op import Op, Role
from jqsim.ir.tensor import Shape
from jqsim.numerics.fft import radices

StateForm = tuple[str, Shape, str]  # It has a state's name, its shape and its type.
_ONE_STATE = (Role.DATA, Role.STATE)


@dataclasses.dataclass(frozen=True)
class Signal(Op):
    def states(self, x: Shape, dtype: str) -> tuple[StateForm, ...]:
        """Describe the states, which are zeros after a reset, for a first operand of this shape and type."""
        return ()

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        """Return the shapes of the outputs that a file has, from those of the operands that it has."""
        return inputs[:1]

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        require(len(inputs) == len(self.roles) and all(inputs[:1]), "it has the wrong operands")
        count = self.roles.count(Role.STATE)
        results = self.results(*inputs[: len(inputs) - count])
        states = tuple(shape for _, shape, _ in self.states(inputs[0], ""))
        require(inputs[len(inputs) - count :] == states, "its states have unfit shapes")
        return (*results, *states)


def _length(x: Shape) -> int:
    require(len(x) == 1, f"it needs a vector, not shape {x}")
    return x[0]


def _check_shift(name: str, value: int, most: int = 31) -> None:
    require(0 <= value <= most, f"its {name} must be from 0 to {most}, not {value}")


@dataclasses.dataclass(frozen=True)
class Framer(Signal):
    """Cuts a stream into overlapping frames, and says whether all the frames of this call are whole."""

    kind = "framer"
    roles = (*_ONE_STATE, Role.STATE)
    frame_size: int
    frame_step: int
    prefill: bool = False

    @property
    def span(self) -> int:
        """How many samples lie between a frame's start and the end of the step that completes it."""
        return self.frame_size if self.prefill else -(-self.frame_size // self.frame_step) * self.frame_step

    def states(self, x: Shape, dtype: str) -> tuple[StateForm, ...]:
        return ("samples", (*x[:-1], self.span), dtype), ("steps", (1,), "int32")

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        (x,), size, step = inputs, self.frame_size, self.frame_step
        require(min(size, step) > 0 and x[-1] % step == 0, f"its input {x} must hold whole steps of {step} samples")
        require(step <= size or not self.prefill, "with prefill, its step must not exceed its frame")
        return (*x[:-1], x[-1] // step, size), ()


@dataclasses.dataclass(frozen=True)
class OverlapAdd(Signal):
    """Joins overlapping frames into a stream, by adding them up."""

    kind = "overlap_add"
    roles = _ONE_STATE
    frame_step: int

    def states(self, x: Shape, dtype: str) -> tuple[StateForm, ...]:
        return (("sums", (*x[:-2], x[-1]), dtype),)

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        (x,) = inputs
        require(len(x) > 1 and 0 < self.frame_step <= x[-1], f"its step {self.frame_step} does not fit the frames {x}")
        return ((*x[:-2], x[-2] * self.frame_step),)


@dataclasses.dataclass(frozen=True)
class Delay(Signal):
    kind = "delay"
    roles = _ONE_STATE
    delay_length: int

    def states(self, x: Shape, dtype: str) -> tuple[StateForm, ...]:
        require(self.delay_length >= 0, "its delay is negative")
        return (("samples", (*x[:-1], self.delay_length + 1), dtype),)  # One more, since no tensor may be empty.


@dataclasses.dataclass(frozen=True)
class Stacker(Signal):
    """Joins each frame with its neighbours, once in `stacker_step` calls, and says whether this is such a call."""

    kind = "stacker"
    roles = (*_ONE_STATE, Role.STATE, Role.STATE)
    num_channels: int
    stacker_left_context: int
    stacker_right_context: int
    stacker_step: int

    @property
    def frames(self) -> int:
        return self.stacker_left_context + 1 + self.stacker_right_context

    def states(self, x: Shape, dtype: str) -> tuple[StateForm, ...]:
        shape = (self.frames * self.num_channels,)
        return ("frames", shape, dtype), ("last", shape, dtype), ("count", (1,), "int32")

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        require(_length(inputs[0]) == self.num_channels, f"its input must have {self.num_channels} channels")
        require(min(self.stacker_left_context, self.stacker_right_context) >= 0, "its context is negative")
        require(0 < self.stacker_step <= self.frames, f"its step must be from 1 to its {self.frames} frames")
        return (self.frames * self.num_channels,), ()


@dataclasses.dataclass(frozen=True)
class Taper(Signal):
    """SignalWindow. It multiplies each frame by its second operand, shifts right, and saturates."""

    kind = "window"
    roles = (Role.DATA, Role.INDEX)
    shift: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        x, weights = inputs
        require(math.prod(x) % _length(weights) == 0, f"its weights {weights} do not fit its input {x}")
        _check_shift("shift", self.shift)
        return (x,)


@dataclasses.dataclass(frozen=True)
class FftAutoScale(Signal):
    """Shifts a frame left as far as fits. Its second output is the count of bits."""

    kind = "fft_auto_scale"

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        return (_length(inputs[0]),), ()


def _check_fft_length(length: int) -> None:
    is_smooth = 4 <= length <= 2**16 and length % 2 == 0 and math.prod(radices(length // 2)) == length // 2
    require(is_smooth, f"its length {length} must be even, from 4 to 65,536, and have no prime factor above 5")


@dataclasses.dataclass(frozen=True)
class Rfft(Signal):
    """The FFT of each zero-padded frame, as real and imaginary parts in turn. Integers are divided by its length."""

    kind = "rfft"
    fft_length: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        (x,) = inputs
        _check_fft_length(self.fft_length)
        require(x[-1] <= self.fft_length, f"its frames of {x[-1]} samples exceed its length {self.fft_length}")
        return ((*x[:-1], self.fft_length + 2),)


@dataclasses.dataclass(frozen=True)
class Irfft(Signal):
    kind = "irfft"
    fft_length: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        (x,) = inputs
        _check_fft_length(self.fft_length)
        require(x[-1] == self.fft_length + 2, f"its input {x} must end in {self.fft_length + 2} values")
        return ((*x[:-1], self.fft_length),)


@dataclasses.dataclass(frozen=True)
class Energy(Signal):
    """The squared magnitude of each bin in a range. The runtime leaves the others unwritten, and jqsim gives 0."""

    kind = "energy"
    start_index: int
    end_index: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        bins, odd = divmod(_length(inputs[0]), 2)
        require(not odd and 0 <= self.start_index <= self.end_index <= bins, f"its range is outside its {bins} bins")
        return ((bins,),)


@dataclasses.dataclass(frozen=True)
class FilterBank(Signal):
    """Sums the bins under triangular filters. Each span of bins is the rising side of one, and the falling of the last.

    The further operands are the two sides' weights, and each span's first bin, first weight and width.
    """

    kind = "filter_bank"
    roles = (Role.DATA, *[Role.INDEX] * 5)
    failure = "one of its filters reaches past its bins or its weights"
    num_channels: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        bins, weights, unweights, *spans = map(_length, inputs)
        require(weights == unweights and min(spans) > self.num_channels > 0, "its tables do not fit its channels")
        require(bins * self.num_channels <= 2**24, "it has more than 2**24 bins times channels")
        return ((self.num_channels,),)


@dataclasses.dataclass(frozen=True)
class FilterBankSquareRoot(Signal):
    """The nearest integer to each root, shifted right by the second operand."""

    kind = "filter_bank_square_root"
    roles = (Role.DATA, Role.INDEX)
    failure = "its count of bits is not from 0 to 31"

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        require(inputs[1] == (), "its count of bits must be one number")
        return ((_length(inputs[0]),),)


@dataclasses.dataclass(frozen=True)
class SpectralSubtraction(Signal):
    """Subtracts a running estimate of the noise, its second output. Odd channels have the alternate weights."""

    kind = "spectral_subtraction"
    roles = _ONE_STATE
    num_channels: int
    smoothing: int
    one_minus_smoothing: int
    alternate_smoothing: int
    alternate_one_minus_smoothing: int
    smoothing_bits: int
    min_signal_remaining: int
    clamping: bool
    spectral_subtraction_bits: int

    def states(self, x: Shape, dtype: str) -> tuple[StateForm, ...]:
        return (("noise", x, dtype),)

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        require(_length(inputs[0]) == self.num_channels, f"its input must have {self.num_channels} channels")
        _check_shift("smoothing_bits", self.smoothing_bits)
        _check_shift("spectral_subtraction_bits", self.spectral_subtraction_bits, 63)
        weights = self.smoothing, self.one_minus_smoothing, self.alternate_smoothing, self.alternate_one_minus_smoothing
        require(
            all(0 <= weight < 2**31 for weight in (*weights, self.min_signal_remaining)), "a weight is out of range"
        )
        return inputs[0], inputs[0]


@dataclasses.dataclass(frozen=True)
class Pcan(Signal):
    """Per-channel amplitude normalisation. A table gives the gain for each channel's noise."""

    kind = "pcan"
    roles = (Role.DATA, Role.DATA, Role.INDEX)
    snr_shift: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        x, noise, table = map(_length, inputs)
        require(x == noise and table >= 125, "it needs a noise for each channel, and a table of 125 entries")
        _check_shift("snr_shift", self.snr_shift, 63)
        return ((x,),)


@dataclasses.dataclass(frozen=True)
class FilterBankLog(Signal):
    """`output_scale` times the natural logarithm of each value, after a left shift."""

    kind = "filter_bank_log"
    output_scale: int
    input_correction_bits: int

    def results(self, *inputs: Shape) -> tuple[Shape, ...]:
        _check_shift("input_correction_bits", self.input_correction_bits)
        require(0 <= self.output_scale < 2**31, "its output_scale is out of range")
        return ((_length(inputs[0]),),)
