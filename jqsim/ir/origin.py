"""Where in the user's model something was computed, and the error that points there."""

import dataclasses
import linecache

from jqsim.errors import Error


@dataclasses.dataclass(frozen=True)
class Origin:
    """A place in the user's model. A field is empty if it is not known.

    Attributes:
        layer: The path of the innermost module, joined by "/".
        function: The library function or class that the user's line called.
    """

    layer: str = ""
    file: str = ""
    line: int = 0
    function: str = ""

    def refuse(self, problem: str, way_out: str) -> Error:
        """The error that names this layer and quotes its line. `problem` is a clause, and `way_out` a sentence."""
        layer = f"Layer {self.layer!r}" if self.layer else "The model's top layer"
        called = f", in {self.function}," if self.function else ""
        place = f"\n  at {self.file}:{self.line}" if self.file else ""
        if code := linecache.getline(self.file, self.line).strip():
            place += f"\n    {code}"
        return Error(f"{layer}{called} cannot run in integers: {problem}.{place}\n{way_out}")
