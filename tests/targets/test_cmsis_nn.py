"""CMSIS-NN's own golden vectors, through the kernels and rules of the `cmsis-nn` targets."""

import plans
import pytest
from goldens import FAMILIES, replay
from oracles import assert_same


@pytest.mark.parametrize("family", FAMILIES)
def test_every_golden_is_reproduced(corpus, family):
    cases = {name: c for name, (of, c) in plans.cases(corpus).items() if of == family}
    assert cases
    for name, c in cases.items():
        assert_same(replay(family, name, c), c["output"], name)


def test_no_family_is_left_out(corpus):
    cases = plans.cases(corpus)
    assert len(cases) == 207 and {family for family, _ in cases.values()} == set(FAMILIES)


def test_the_single_rounding_build_misses_a_golden(corpus):
    _, c = plans.cases(corpus)["conv_5"]
    assert (replay("conv", "conv_5", c, "cmsis-nn-single") != c["output"]).any()
