"""The options of a custom operator, which a file stores as a FlexBuffer: a map from names to numbers."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from jqsim.errors import Error

_MOST_OPTIONS = 256  # A damaged map may claim to have billions.


def decode(data: np.ndarray | None) -> dict[str, Any]:
    """The options that are numbers or truth values, in the order of their names."""
    from flatbuffers import flexbuffers  # Imported here, so that jqsim can be imported without it.

    if data is None or not data.size:
        return {}
    try:
        stored = flexbuffers.GetRoot(data.tobytes()).AsMap
        keys, values = stored.Keys, stored.Values
        pairs = [(keys[i].AsKey, values[i]) for i in range(min(len(stored), _MOST_OPTIONS))]
        return {key: value.Value for key, value in pairs if value.IsNumeric or value.IsBool}
    except (struct.error, LookupError, ValueError, TypeError, OverflowError):
        raise Error("The options of a custom operator in the file are damaged. Copy or export it again.") from None


def encode(options: Mapping[str, Any]) -> np.ndarray:
    from flatbuffers import flexbuffers

    return np.frombuffer(flexbuffers.Dumps(dict(options)), np.uint8)
