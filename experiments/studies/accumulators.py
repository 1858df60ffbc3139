"""Accuracy against accumulator width. The blind model is trained with 32 bits. The argument is the runs' folder."""

from common import on_target, study

if __name__ == "__main__":
    study(__file__, lambda cell: cell.partition("-")[0] + "-32", on_target)
