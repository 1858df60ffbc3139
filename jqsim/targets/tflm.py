"""TFLite Micro's reference kernels, by operator and activation type."""

from jqsim.targets.arithmetic import DOUBLE

RULES = {
    ("conv", "int8"): DOUBLE,
    ("depthwise_conv", "int8"): DOUBLE,
    ("transposed_conv", "int8"): DOUBLE,
    ("fully_connected", "int8"): DOUBLE,
    ("add", "int8"): DOUBLE,
    ("sub", "int8"): DOUBLE,
    ("mul", "int8"): DOUBLE,
    ("mean", "int8"): DOUBLE,
    ("requantize", "int8"): DOUBLE,
    ("leaky_relu", "int8"): DOUBLE,
    ("prelu", "int8"): DOUBLE,
    ("softmax", "int8"): DOUBLE,
    ("logistic", "int8"): DOUBLE,
    ("tanh", "int8"): DOUBLE,
    ("relu", "int8"): DOUBLE,
    ("hard_swish", "int8"): DOUBLE,
}
