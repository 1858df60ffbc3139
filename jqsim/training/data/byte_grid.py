"""The input scale and zero point with which a device can feed each byte, less 128, as its code."""

import numpy as np

from jqsim.formats.arrays import blocks
from jqsim.training.data.rows import Rows

_BYTES = np.arange(256)[:, None]
_MOST_ERROR = 0.499  # In codes. Any nearer to a tie, and a runtime's float32 rounding could choose the other code.


def _holds_bytes(rows: Rows) -> bool:
    """Whether the rows are uint8, or are divided by 255 and hold only whole numbers that fit a byte."""
    if rows.stored.dtype == np.uint8:
        return True
    if np.any(rows.scale != 255):
        return False
    return all(np.isin(rows.stored[rows.index[block]], _BYTES).all() for block in blocks(rows.shape))


def byte_grid(rows: Rows) -> tuple[float, int] | None:
    """The scale and the zero point; or None if the rows are not bytes, or if no one pair serves all their channels."""
    if not _holds_bytes(rows):
        return None
    offset, divisor = np.ravel(rows.offset), np.ravel(rows.scale)
    scale, zero_point = float(np.float32(1 / float(divisor[0]))), round(float(offset[0])) - 128
    codes = (_BYTES - offset.astype(np.float64)) / divisor / scale + zero_point
    return (scale, zero_point) if np.abs(codes - (_BYTES - 128)).max() < _MOST_ERROR else None
