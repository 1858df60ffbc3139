"""Vela's own scaling functions as an oracle, and scales to try them on."""

import numpy as np

COUNT = 20_000


def oracle(name):
    from ethosu.vela import scaling

    return getattr(scaling, name)


def scales(seed, dtype, low, high):
    """Draw arbitrary numbers, powers of two, their neighbours, and ties of the 31-bit and the 15-bit multiplier."""
    random = np.random.default_rng(seed)
    fractions = [
        random.uniform(0.5, 1, COUNT),
        1 - random.integers(0, 4, COUNT) * 2.0 ** -random.integers(14, 40, COUNT),
        (random.integers(2**30, 2**31, COUNT) + 0.5) / 2**31,
        (random.integers(2**14, 2**15, COUNT) + 0.5) / 2**15,
    ]
    chosen = np.choose(random.choice(4, COUNT, p=[0.55, 0.15, 0.15, 0.15]), fractions)
    return np.ldexp(chosen, random.integers(low, high, COUNT)).astype(dtype)


def mended(name, results):
    """Correct Vela's results for the two faults that jqsim does not copy."""
    results = list(results)
    if name == "reduced_quantise_scale":
        return (0, 16) if results[1] < 0 else tuple(results)
    for at in {"simplified": [2], "advanced": [0, 2]}.get(name.partition("_")[0], [0]):
        if results[at] == 2**31 and name != "quantise_pooling_scale":
            results[at : at + 2] = (2**30, results[at + 1] - 1) if results[at + 1] else (0, 16)
    return tuple(results)
