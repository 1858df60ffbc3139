"""Accuracy against multiplier width. The blind model is trained with 31 bits. The argument is the runs' folder."""

from common import on_target, study

if __name__ == "__main__":
    study(__file__, lambda _: "multiplier_bits=31", on_target)
