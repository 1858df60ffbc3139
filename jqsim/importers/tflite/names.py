"""Find a layer's own name in the names that TensorFlow's converter gives to tensors.

Such a name lists every operation that was fused into the operator, each as model/layer/operation:
"net/relu/Relu;net/norm/batchnorm/add_1;net/stem/BiasAdd;net/stem/convolution" belongs to the layer "stem".
"""

import collections
import re
from collections.abc import Iterable

_BIAS = re.compile(r"/BiasAdd\d*$")
_PRODUCT = re.compile(r"/(Conv[123]D|convolution|conv_transpose|depthwise|MatMul|Einsum)[\d_]*$")
# TensorFlow's functions open these scopes inside a layer.
_INNER_SCOPE = re.compile(
    r"/(Conv1D|convolution|conv_transpose|separable_conv2d|depthwise|Tensordot|einsum|moments|weighted_moments"
    r"|batchnorm|Gelu|BiasAdd|MatMul|GatherV2|TensorArrayV2\w+)(_\d+)?(/.*)?$"
)
_MODEL_OUTPUT = re.compile(r"(StatefulPartitionedCall|PartitionedCall|Identity)[\d_:]*")


def model_scope(names: Iterable[str]) -> str:
    """The model's name with its slash, if most of the names start with it."""
    paths = [path for name in names if len(path := name.split(";")[0].split("/")) > 2]
    for scope, count in collections.Counter(path[0] for path in paths).most_common(1):
        if 2 * count > len(paths):
            return f"{scope}/"
    return ""


def is_anonymous(name: str) -> bool:
    """Whether this is what the converter calls an output of the model, which says nothing of its layer."""
    return bool(_MODEL_OUTPUT.fullmatch(name))


def layer_name(name: str, scope: str, has_kernel: bool) -> str:
    parts = [part.removeprefix(scope) for part in name.split(";") if part] or [name]
    if has_kernel:  # The converter also lists the layers with which this one shares a constant. Its own comes last.
        parts = [*filter(_BIAS.search, parts), *filter(_PRODUCT.search, reversed(parts)), *parts]
    return _INNER_SCOPE.sub("", parts[0].rpartition("/")[0]) or parts[0]
