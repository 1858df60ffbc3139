"""Bit planes, and products of narrow codes by AND and popcount, as TVM's bit-serial operators have them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import Error, choose
from jqsim.numerics.arrays import as_array, is_float, is_traced
from jqsim.numerics.dtypes import type_name
from jqsim.numerics.wide import Wide

_WORDS = {"uint8": 8, "uint16": 16, "uint32": 32, "uint64": 64}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["low", "high"], meta_fields=[])
class UnsignedWide(Wide):
    """A uint64 array under `jit`, where JAX has no such type. `np.asarray` converts it to uint64."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(super().__array__().view(np.uint64), dtype)


def bitpack(x: Any, bits: int, pack_axis: int = -1, bit_axis: int = 0, pack_type: Any = "uint32") -> Any:
    """Pack the low bits of integers into bit planes.

    Plane b holds bit b of every element, and the first element of a word goes into its top bit.

    `pack_axis` is the axis of `x` that shrinks by the word's width, and `bit_axis` the result's axis of planes.

    >>> import jqsim as jq
    >>> jq.bitpack([3, 0, 0, 0, 0, 0, 1, 2], bits=2, pack_type="uint8").tolist()
    [[130], [129]]
    """
    codes, width = _codes(x, "x"), _WORDS[choose("pack_type", type_name(pack_type), _WORDS)]
    pack_axis, bit_axis = _axis(pack_axis, codes.ndim, "pack_axis"), _axis(bit_axis, codes.ndim + 1, "bit_axis")
    if spare := -codes.shape[pack_axis] % width:
        raise Error(
            f"Axis {pack_axis} has {codes.shape[pack_axis]} elements, which do not fill words of {width} bits. "
            f"Pad it with {spare} zeros, or choose a narrower pack_type."
        )
    words = _planes(jnp.moveaxis(codes, pack_axis, -1), _bits(bits, "bits"), min(width, 32))
    halves = [words] if width < 64 else [words[..., 1::2], words[..., ::2]]
    low, *high = (jnp.moveaxis(jnp.moveaxis(half, -1, pack_axis + 1), 0, bit_axis) for half in halves)
    if not high:
        return low.astype(type_name(pack_type))
    wide = UnsignedWide(low, high[0].astype(jnp.int32))
    return wide if is_traced(wide) else np.asarray(wide)


def bitunpack(
    planes: Any, bits: int | None = None, pack_axis: int = -1, bit_axis: int = 0, pack_type: Any = None
) -> Array:
    """Recover the uint8 codes that `bitpack` made these planes from, given the same arguments.

    `bits` and `pack_type` follow from the planes. If they are given, they must agree.
    """
    words = planes if isinstance(planes, Wide) else as_array(planes, "planes")
    found = "uint64" if isinstance(words, Wide) else words.dtype.name
    if found not in _WORDS or (pack_type is not None and type_name(pack_type) != found):
        raise Error(
            f"The planes are {found}, not {type_name(pack_type) if pack_type else 'unsigned words'}. Give them as "
            "`bitpack` returned them. A uint64 array must cross a jit boundary as jq.wide(planes.view('int64'))."
        )
    rank = len(words.shape)
    pack_axis, bit_axis = _axis(pack_axis, rank - 1, "pack_axis"), _axis(bit_axis, rank, "bit_axis")
    if _bits(words.shape[bit_axis], "The length of bit_axis") != (bits or words.shape[bit_axis]):
        raise Error(f"Axis {bit_axis} has {words.shape[bit_axis]} planes, not {bits}. Check bit_axis.")
    if isinstance(words, Wide):
        halves = [words.high, words.low]
    else:
        halves = [words >> 32, words] if found == "uint64" else [words]
    moved = [jnp.moveaxis(jnp.moveaxis(half.astype(np.uint32), bit_axis, 0), pack_axis + 1, -1) for half in halves]
    places = jnp.arange(min(_WORDS[found], 32), dtype=jnp.uint32)[::-1]
    digits = jnp.stack(moved, -1)[..., None] >> places & 1
    codes = functools.reduce(jnp.bitwise_or, (plane << bit for bit, plane in enumerate(digits))).astype(jnp.uint8)
    return jnp.moveaxis(codes.reshape(*codes.shape[:-3], np.prod(codes.shape[-3:])), -1, pack_axis)


def bitserial_dense(x: Any, w: Any, data_bits: int, weight_bits: int, weight_encoding: str = "unsigned") -> Array:
    """Multiply [..., in] codes by [out, in] codes into int32, reading only the low bits of each code.

    `x` is unsigned, and so is `w` by default. With the "bipolar" encoding each bit of `w` stands for -1 or +1, so a
    code of B bits stands for 2w - (2**B - 1).

    >>> import jqsim as jq
    >>> jq.bitserial_dense([[3, 1]], [[1, 0]], data_bits=2, weight_bits=1, weight_encoding="bipolar").tolist()
    [[2]]
    """
    x, w, options = _codes(x, "x"), _codes(w, "w"), _options(data_bits, weight_bits, weight_encoding)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise Error(f"x has shape {x.shape} and w {w.shape}. Give them as [..., in] and [out, in].")
    _check_depth(w.shape[1], *options[:2])
    return _dense(x, w, *options)


def bitserial_conv2d(
    x: Any,
    w: Any,
    data_bits: int,
    weight_bits: int,
    weight_encoding: str = "unsigned",
    stride: Any = 1,
    padding: Any = 0,
    layout: str = "NHWC",
) -> Array:
    """Convolve codes in the way that `bitserial_dense` multiplies them.

    The layout "NHWC" takes HWIO weights, and the layout "NCHW" takes OIHW weights.

    `padding` adds zeros: one number, (height, width), (top, left, bottom, right), "same" or "valid".
    """
    x, w, options = _codes(x, "x"), _codes(w, "w"), _options(data_bits, weight_bits, weight_encoding)
    channels_first = choose("layout", str(layout).upper(), ("NHWC", "NCHW")) == "NCHW"
    if x.ndim != 4 or w.ndim != 4 or (x.shape[1] != w.shape[1] if channels_first else x.shape[3] != w.shape[2]):
        raise Error(f"x has shape {x.shape} and w {w.shape}. Give them as NHWC and HWIO, or NCHW and OIHW.")
    if channels_first:
        x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    steps = _sizes(stride, "stride", (1, 2), 1)[:2]
    if isinstance(padding, str):
        pads = lax.padtype_to_pads(
            x.shape[1:3], w.shape[:2], steps, choose("padding", padding.upper(), ("SAME", "VALID"))
        )
    else:
        top, left, bottom, right = _sizes(padding, "padding", (1, 2, 4), 0)
        pads = [(top, bottom), (left, right)]
    if any(size + sum(pad) < taps for size, pad, taps in zip(x.shape[1:3], pads, w.shape[:2], strict=True)):
        raise Error(f"A kernel of {w.shape[:2]} does not fit an image of {x.shape[1:3]}. Pad the image.")
    _check_depth(w.size // max(w.shape[3], 1), *options[:2])
    y = _conv(x, w, steps, tuple(map(tuple, pads)), *options)
    return y.transpose(0, 3, 1, 2) if channels_first else y


def _codes(x: Any, what: str) -> Array:
    x = as_array(x, what)
    if is_float(x) or not x.ndim:
        raise Error(f"{what} must be an array of integers, not {x.dtype} of shape {x.shape}. Use jq.cast on floats.")
    return jnp.asarray(x.astype(np.uint8))


def _bits(bits: Any, what: str) -> int:
    if isinstance(bits, bool) or not isinstance(bits, int | np.integer) or not 1 <= bits <= 8:
        raise Error(f"{what} must be a fixed whole number from 1 to 8, not {bits!r}.")
    return int(bits)


def _axis(axis: Any, count: int, what: str) -> int:
    if not isinstance(axis, int | np.integer) or not -count <= axis < count:
        raise Error(f"{what} must be a fixed axis from {-count} to {count - 1}, not {axis!r}.")
    return int(axis) % count


def _sizes(given: Any, what: str, lengths: tuple[int, ...], least: int) -> tuple[int, ...]:
    """Check the sizes, and repeat them until there are four."""
    sizes = list(given) if isinstance(given, tuple | list | np.ndarray) else [given]
    if len(sizes) not in lengths or not all(isinstance(n, int | np.integer) and n >= least for n in sizes):
        raise Error(
            f"{what} must be {' or '.join(map(str, lengths))} fixed whole number(s) from {least}, not {given!r}."
        )
    return tuple(map(int, sizes * (4 // len(sizes))))


def _options(data_bits: int, weight_bits: int, encoding: str) -> tuple[int, int, bool]:
    bipolar = choose("weight_encoding", encoding, ("unsigned", "bipolar")) == "bipolar"
    return _bits(data_bits, "data_bits"), _bits(weight_bits, "weight_bits"), bipolar


def _check_depth(depth: int, data_bits: int, weight_bits: int) -> None:
    if depth * (2**data_bits - 1) * (2**weight_bits - 1) >= 2**31:
        raise Error(f"A sum of {depth:,} such products can pass int32. Split the input channels, and add the parts.")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _planes(codes: Array, bits: int, width: int) -> Array:
    """Pack [..., n] codes into uint32 [bits, ..., words], with `width` elements in a word. Zeros fill the last word."""
    codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % width)]).astype(jnp.uint32)
    grouped = codes.reshape(*codes.shape[:-1], codes.shape[-1] // width, width)
    places = jnp.arange(width, dtype=jnp.uint32)[::-1]
    return jnp.stack([((grouped >> bit & 1) << places).sum(-1, dtype=jnp.uint32) for bit in range(bits)])


def _product(x: Array, w: Array, bipolar: bool) -> Array:
    """Multiply planes of [..., words] by planes of [out, words]. Planes i and j contribute with weight 2**(i + j)."""

    def ones(words: Array) -> Array:
        return lax.population_count(words).astype(jnp.int32).sum(-1, dtype=jnp.int32)

    def by_plane(plane: Array) -> Array:
        total = functools.reduce(jnp.add, (ones(plane[..., None, :] & row) << bit for bit, row in enumerate(w)))
        return 2 * total - (2 ** len(w) - 1) * ones(plane)[..., None] if bipolar else total

    return functools.reduce(jnp.add, (by_plane(plane) << bit for bit, plane in enumerate(x)))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _dense(x: Array, w: Array, data_bits: int, weight_bits: int, bipolar: bool) -> Array:
    return _product(_planes(x, data_bits, 32), _planes(w, weight_bits, 32), bipolar)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _conv(x: Array, w: Array, stride: Any, pads: Any, data_bits: int, weight_bits: int, bipolar: bool) -> Array:
    """Pack the channels once, and multiply each window as one row of words."""
    image = jnp.pad(_planes(x, data_bits, 32), [(0, 0), (0, 0), *pads, (0, 0)])
    height, width = (size - taps + 1 for size, taps in zip(image.shape[2:4], w.shape[:2], strict=True))
    slices = [image[:, :, i : i + height : stride[0], j : j + width : stride[1]] for i, j in np.ndindex(w.shape[:2])]
    kernel = _planes(w.transpose(3, 0, 1, 2), weight_bits, 32)
    return _product(jnp.concatenate(slices, -1), kernel.reshape(weight_bits, w.shape[3], -1), bipolar)
