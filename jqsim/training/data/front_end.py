"""The audio front end: a model of TFLite Micro's Signal operators that turns a frame of samples into log-mel features.

It keeps no state, so a device may compute the frames one at a time as the samples arrive, or all at once.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.formats.tflite.tables import NO_SCALE
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op
from jqsim.ir.tensor import Tensor
from jqsim.ops import binary, movement, signal, unscaled

FRAME_SECONDS, STRIDE_SECONDS = 0.03, 0.02
_LOWEST_HERTZ = 125
# A feature is 20 times the natural logarithm of a band's magnitude, less 152. So one code is 0.43 dB, the top code is a
# full-scale tone, and the bottom one lies below the noise of 16-bit samples.
_LOG_SCALE, _LOG_OFFSET = 20, 152


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    """How recordings become rows.

    Attributes:
        model: It takes one frame of int16 samples to an int8 feature for each band.
        clip_samples: The length of the clip that makes one row.
        frame_stride: The count of samples from one frame's start to the next.
        continuous: Whether a recording is cut into successive clips. If not, it holds one sound, such as a word.
    """

    model: IntegerModel
    sample_rate: int
    clip_samples: int
    frame_stride: int
    continuous: bool

    @property
    def numbers(self) -> dict[str, Any]:
        """All but the model, as `preprocessing.json` has them."""
        return {name: value for name, value in vars(self).items() if name != "model"}

    def frames(self, clips: np.ndarray) -> np.ndarray:
        """A view of the clips as [clips, frames, samples]."""
        windows = np.lib.stride_tricks.sliding_window_view(clips, self.model.inputs[0].shape[-1], -1)
        return windows[:, :: self.frame_stride]

    def rows(self, clips: np.ndarray) -> np.ndarray:
        """The features as [clips, frames, bands]. Each is a byte, which is the model's output plus 128."""
        frames = self.frames(clips)
        features = np.asarray(self.model(frames.reshape(-1, frames.shape[-1])))
        return features.reshape(*frames.shape[:2], -1).view(np.uint8) ^ 128


def design(sample_rate: int, seconds: float, bands: int, continuous: bool) -> FrontEnd:
    """The front end for clips of about `seconds`. A clip is lengthened to end with a whole frame."""
    frame, stride = (round(sample_rate * length) for length in (FRAME_SECONDS, STRIDE_SECONDS))
    strides = max(-(-(round(sample_rate * seconds) - frame) // stride), 0)
    return FrontEnd(_model(sample_rate, frame, bands), sample_rate, frame + strides * stride, stride, continuous)


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def _filters(sample_rate: int, fft_length: int, bands: int) -> list[np.ndarray]:
    """The tables of triangular filters that are evenly spaced in mel, with weights of 14 bits."""
    edges = np.linspace(_mel(_LOWEST_HERTZ), _mel(0.475 * sample_rate), bands + 2)
    bins = _mel(np.arange(fft_length // 2 + 1) * sample_rate / fft_length)
    starts = np.searchsorted(bins, edges)
    widths = np.diff(starts)
    if not (widths[:-1] + widths[1:]).all():
        raise Error(f"At {sample_rate:,} Hz, some of {bands} bands would be empty. Lower data.bands.")
    rising = np.rint(2**14 * (np.interp(bins[starts[0] : starts[-1]], edges, np.arange(bands + 2)) % 1))
    return [
        np.asarray(table, np.int16) for table in (2**14 - rising, rising, starts[:-1], starts[:-1] - starts[0], widths)
    ]


def _model(sample_rate: int, frame: int, bands: int) -> IntegerModel:
    tensors, nodes, constants = [Tensor("samples", (1, frame), "int16", scaled=False)], [], {}

    def declare(name: str, shape: tuple[int, ...], dtype: str) -> int:
        tensors.append(Tensor(name, shape, dtype, scaled=False))
        return len(tensors) - 1

    def add(name: str, op: Op, dtypes: str, *operands: Any) -> list[int]:
        """An operand is a tensor's index, or the values of a constant."""
        inputs = []
        for position, operand in enumerate(operands):
            if not isinstance(operand, int):
                constants[len(tensors)] = operand
                operand = declare(f"{name}:{position}", operand.shape, operand.dtype.name)
            inputs.append(operand)
        forms = zip(
            (name, f"{name}:bits"), op.shapes(*(tensors[i].shape for i in inputs)), dtypes.split(), strict=False
        )
        outputs = [declare(*form) for form in forms]
        nodes.append(Node(op, tuple(inputs), tuple(outputs)))
        return outputs

    length = 1 << (frame - 1).bit_length()
    hann = np.rint(32767 * np.sin(np.pi * (np.arange(frame) + 0.5) / frame) ** 2).astype(np.int16)
    (x,) = add("frame", movement.Reshape((frame,)), "int16", 0)
    (x,) = add("window", signal.Taper(shift=15), "int16", x, hann)
    x, bits = add("scaled", signal.FftAutoScale(), "int16 int32", x)
    (x,) = add("spectrum", signal.Rfft(length), "int16", x)
    (x,) = add("energy", signal.Energy(0, length // 2 + 1), "uint32", x)
    (x,) = add("bands", signal.FilterBank(bands), "uint64", x, *_filters(sample_rate, length, bands))
    (x,) = add("magnitude", signal.FilterBankSquareRoot(), "uint32", x, bits)
    (x,) = add("log", signal.FilterBankLog(_LOG_SCALE, input_correction_bits=0), "int16", x)
    (x,) = add("wide", unscaled.Cast(), "int32", x)
    for name, op, number in [
        ("centred", binary.Add(), -_LOG_OFFSET),
        ("capped", binary.Minimum(), 127),
        ("floored", binary.Maximum(), -128),
    ]:
        (x,) = add(name, op, "int32", x, np.array([number], np.int32))
    (x,) = add("features", unscaled.Cast(), "int8", x)
    graph, quants = Graph(tuple(tensors), tuple(nodes), (0,), (x,)), dict.fromkeys(range(len(tensors)), NO_SCALE)
    return IntegerModel(graph, targets.target("tflm"), *jax.device_put((quants, constants)))
