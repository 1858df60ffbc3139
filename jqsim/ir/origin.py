"""Where in the user's model something was computed, and the refusal that points there."""

import dataclasses
import linecache

from jqsim.errors import Error


@dataclasses.dataclass(frozen=True)
class Origin:
    layer: str = ""  # The path of the innermost module, joined by "/".
    file: str = ""
    line: int = 0
    function: str = ""  # The library function or class that the user's line called, where known.

    def refuse(self, problem: str, way_out: str) -> Error:
        layer = f"Layer {self.layer!r}" if self.layer else "The model's top layer"
        called = f", in {self.function}," if self.function else ""
        code = linecache.getline(self.file, self.line).strip()
        place = f"\n  at {self.file}:{self.line}" + (f"\n    {code}" if code else "") if self.file else ""
        return Error(f"{layer}{called} cannot run in integers: {problem}.{place}\n{way_out}")
