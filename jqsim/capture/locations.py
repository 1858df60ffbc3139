"""Find the module and the line of the user's code that each equation of a jaxpr comes from."""

import dataclasses
import os
import sysconfig
import traceback
from typing import Any

import flax
import jax

from jqsim.capture.source import SCOPE_MARK
from jqsim.ir.origin import Origin

_JAX, _FLAX = (os.path.dirname(module.__file__ or "") + os.sep for module in (jax, flax))
_JQSIM = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRAINING = _JQSIM + "training" + os.sep  # It holds the built-in networks, which count as the user's code.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _is_users(file: str) -> bool:
    if file.startswith(_JQSIM):
        return file.startswith(_TRAINING)
    is_standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return not is_standard and not file.startswith((_JAX, _FLAX, "<frozen"))


def is_from_jax(jaxpr: Any) -> bool:
    """Whether this jaxpr is the trace of one of JAX's own functions."""
    return (jaxpr.debug_info.func_filename or "").startswith(_JAX)


def caller() -> Origin:
    """The line that called jqsim. It stands in for the user's line where a model is made of library layers alone."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if _is_users(file):
            return Origin() if file.startswith(_JQSIM) else Origin(file=file, line=line)
    return Origin()


def place_of(error: Exception) -> str:
    """A line for a message that says where in the user's code this was raised, or nothing."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def origin_of(equation: Any, outer: Origin) -> Origin:
    """Where a jaxpr's equation comes from. `outer` is the origin of the call that it is inside."""
    layer, function = _module_path(equation, outer), ""
    stack = equation.source_info.traceback
    for frame in stack.frames if stack else ():  # The innermost frame comes first.
        if _is_users(frame.file_name):
            return Origin(layer, frame.file_name, frame.line_num, function)
        function = function or _library_name(frame.file_name, frame.function_name)
    return dataclasses.replace(outer, layer=layer, function=function or outer.function)


def _module_path(equation: Any, outer: Origin) -> str:
    scopes = [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == "Scope"]
    if nnx_paths := [name.removeprefix(SCOPE_MARK) for name in scopes if name.startswith(SCOPE_MARK)]:
        return nnx_paths[-1]
    # Linen's scopes start with the root module's class, and add a method's name after a dot.
    linen_names = [name.split(".")[0] for name in (scopes if outer.layer else scopes[1:])]
    return "/".join(filter(None, [outer.layer, *linen_names]))


def _library_name(file: str, function: str) -> str:
    """The name by which a user knows this frame, if it is a Flax layer or a public function of an `nn` package."""
    name = function.removesuffix(".__call__")
    is_layer = file.startswith(_FLAX) and name not in (function, "Sequential")
    is_public = f"{os.sep}nn{os.sep}" in file and name.isidentifier() and not name.startswith("_")
    return name if is_layer or is_public else ""
