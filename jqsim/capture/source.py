"""Present an NNX module, a Linen `apply` or a plain function as one pure function of named variables."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.numerics.arrays import is_float

SCOPE_MARK = "jqsim:"  # This starts the name of a scope that holds an NNX module's path.


@dataclasses.dataclass(frozen=True)
class Source:
    """The user's model.

    Attributes:
        call: The model as `call(variables, *inputs)`.
        variables: Copies of its float arrays. Any other state is fixed inside `call`.
        trainable: The variables that an optimiser may change.
    """

    call: Callable[..., Any]
    variables: dict[Path, jax.Array]
    trainable: frozenset[Path]

    @property
    def statistics(self) -> tuple[tuple[Path, Path], ...]:
        """Each BatchNorm's running mean and variance. NNX and Linen both call these "mean" and "var"."""
        pairs = [(path, (*path[:-1], "var")) for path in self.variables if path[-1] == "mean"]
        return tuple((mean, variance) for mean, variance in pairs if variance in self.variables)

    def with_arguments(self, structure: Any) -> "Source":
        """A source that takes plain arrays, and passes them to this one in the dicts that `structure` describes."""
        return dataclasses.replace(self, call=lambda variables, *x: self.call(variables, *structure.unflatten(x)))


def as_source(model: Any, variables: Any, kwargs: Mapping[str, Any] | None = None) -> Source:
    """The source for these arguments of `jq.prepare`."""
    if not isinstance(kwargs, Mapping | None):
        raise Error(f'kwargs must be a dict, such as {{"train": False}}, not {type(kwargs).__name__}.')
    kwargs = dict(kwargs or {})
    if isinstance(model, linen.Module):
        if variables is None:
            raise Error("A Linen module needs its variables: jq.prepare(module.apply, calibration, variables=v).")
        model = model.apply
    if isinstance(model, type) or not callable(model):
        raise Error(
            f"jq.prepare takes an NNX module or a function, not {model!r:.80}. Pass a model that can be called."
        )
    if isinstance(model, nnx.Module):
        if variables is not None:
            raise Error("An NNX module holds its own variables. Leave out `variables`.")
        return _from_nnx(model, "__call__", kwargs)
    if variables is None:
        if isinstance(getattr(model, "__self__", None), nnx.Module):
            return _from_nnx(model.__self__, model.__name__, kwargs)
        return _from_tree(lambda _, *inputs: model(*inputs, **kwargs), {}, lambda _: False)
    function = functools.partial(model, **kwargs)
    if isinstance(variables, Mapping) and "params" in variables:
        return _from_tree(function, variables, lambda path: path[0] == "params")
    return _from_tree(function, variables, lambda path: "batch_stats" not in path)


def _path(keys: tuple[Any, ...]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys) or ("variables",)


def _from_tree(
    function: Callable[..., Any], tree: Any, trains: Callable[[Path], bool], name: Callable[..., Path] = _path
) -> Source:
    """The source for `function(tree, *inputs)`. `name` turns a leaf's keys into its path."""
    keyed, structure = jax.tree.flatten_with_path(tree)
    leaves = [(name(keys), leaf) for keys, leaf in keyed]

    def call(variables: Mapping[Path, jax.Array], *inputs: jax.Array) -> Any:
        return function(jax.tree.unflatten(structure, [variables.get(path, leaf) for path, leaf in leaves]), *inputs)

    floats = {path: _copy(leaf) for path, leaf in leaves if is_float(leaf)}
    return Source(call, floats, frozenset(filter(trains, floats)))


def _copy(leaf: Any) -> jax.Array:
    """A JAX array with a buffer of its own. `jnp.array` would do the same, but it compiles once for each shape."""
    return jax.device_put(leaf if isinstance(leaf, jax.Array) else np.array(leaf), may_alias=False)


def _from_nnx(model: nnx.Module, method: str, kwargs: Mapping[str, Any]) -> Source:
    private = nnx.merge(*nnx.split(model), copy=True)  # The user's own module must stay in the mode that it is in.
    private.eval()
    definition, state = nnx.split(private)

    def run(state: nnx.State, *inputs: jax.Array) -> Any:
        module = nnx.merge(definition, state, copy=True)
        _name_scopes(module)
        return getattr(module, method)(*inputs, **kwargs)

    def name(keys: tuple[Any, ...]) -> Path:
        return _path(tuple(key for key in keys if key != jax.tree_util.GetAttrKey("value")))

    params = {name(keys) for keys, _ in jax.tree.leaves_with_path(nnx.state(private, nnx.Param))}
    return _from_tree(run, state, params.__contains__, name)


def _name_scopes(root: nnx.Module) -> None:
    """Make each submodule of this throwaway copy run in a scope that names its path. NNX does not do that itself."""
    for path, module in list(nnx.iter_modules(root)):
        if path and callable(module):
            vars(module)["_jqsim_path"] = "/".join(map(str, path))
            object.__setattr__(module, "__class__", _scoped(type(module)))


@functools.cache
def _scoped(base: Any) -> type:
    """A subclass whose `__call__` runs in that scope."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(SCOPE_MARK + self._jqsim_path):
            return base.__call__(self, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": __call__, "__module__": base.__module__})
