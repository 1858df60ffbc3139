"""Read a pretrained model's weights and tokenize its text."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def read_weights(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """The arrays by module, so that jqsim names each layer after its module."""
    modules = defaultdict(dict)
    for key, array in load_file(path).items():
        module, name = key.removeprefix("transformer.").rsplit(".", 1)
        if np.issubdtype(array.dtype, np.floating) and array.ndim <= 2:
            modules[module][name] = array
    return dict(modules)


def tokenize(path: Path, lines: list[str], length: int, padded: bool) -> np.ndarray:
    """An encoder gets each line with padding. A language model gets each line with those that follow it."""
    tokenizer = Tokenizer.from_file(str(path)).compile()
    texts = lines if padded else [" ".join((lines * 2)[i : i + length]) for i in range(len(lines))]
    return np.int32([(list(tokenizer.encode(text).ids) + [0] * length)[:length] for text in texts])
