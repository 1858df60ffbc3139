"""The keys of a plan's cases. A key that CMSIS-NN's own plan has keeps its spelling and its default."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ValueError(
            f"{name!r} cannot name a folder and C symbols. Start with a letter, and use at most 100 ASCII "
            "letters, digits and underscores"
        )
    return name


def _flag(value: Any) -> Any:
    return bool(value) if type(value) is int and value in (0, 1) else value


def _pair(value: Any) -> Any:
    return [value] if type(value) is int else value


Size = Annotated[int, Field(ge=1, le=2**24)]
Width = Annotated[int, Field(ge=0, le=2**24)]
Whole = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Code = Annotated[int, Field(ge=-32768, le=32767)]
Scale = Annotated[float, Field(ge=1e-30, le=1e30)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Padding = Annotated[Literal["SAME", "VALID"], BeforeValidator(lambda x: x.upper() if isinstance(x, str) else x)]
Sizes = Annotated[list[Size], BeforeValidator(_pair), Field(max_length=8)]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: Annotated[str, AfterValidator(_identifier)]
    op_type: str
    suite_name: str = ""


class KernelSpec(Spec):
    """A case for a CMSIS-NN kernel."""

    input_data_type: Literal["int8_t", "int16_t"] = "int8_t"
    weights_data_type: Literal["int4_t", "int8_t", "int16_t"] = "int8_t"
    bias_data_type: Literal["int32_t", "int64_t"] | None = None
    shift_and_mult_data_type: Literal["int32_t"] = "int32_t"
    # These keys control CMSIS-NN's own generator. They change no value here.
    interpreter: str = ""
    tflite_generator: str = ""
    json_template: str = ""
    arena_size: int = 0

    @property
    def dtype(self) -> str:
        return self.input_data_type.removesuffix("_t")


class RescaledSpec(KernelSpec):
    output_scale: Scale | None = None
    output_zp: Code | None = None
    out_activation_min: Code | None = None
    out_activation_max: Code | None = None


class WeightedSpec(RescaledSpec):
    in_ch: Size
    out_ch: Size
    batch_size: Size = 1
    input_batches: Size = 1  # CMSIS-NN's generator overwrites it with batch_size.
    generate_bias: Flag = True
    input_scale: Scale | None = None
    input_zp: Code | None = None
    w_scale: Scale | list[Scale] | None = None
    w_zp: Literal[0] = 0
    w_type: Literal["INT4", "INT8"] | None = None
    bias_scale: float = 0  # This is ignored: the bias scale is always the input's scale times the weights' scale.
    bias_zp: Literal[0] = 0
    input_min: Whole | None = None
    input_max: Whole | None = None
    weights_min: Whole | None = None
    weights_max: Whole | None = None
    bias_min: Whole | None = None
    bias_max: Whole | None = None


class FullyConnectedSpec(WeightedSpec):
    per_channel_quant: Flag = False


class TransposeConvSpec(WeightedSpec):
    input_w: Size
    input_h: Size
    filter_x: Size
    filter_y: Size
    padding: Padding = "VALID"
    stride_x: Size = 1
    stride_y: Size = 1


class DepthwiseConvSpec(TransposeConvSpec):
    dilation_x: Size = 1
    dilation_y: Size = 1


class ConvSpec(DepthwiseConvSpec):
    groups: Size = 1


class BatchMatmulSpec(KernelSpec):
    lhs_batch: Size = 1
    lhs_height: Size = 1
    lhs_rows: Size
    lhs_cols: Size
    rhs_batch: Size = 1
    rhs_height: Size = 1
    rhs_rows: Size
    rhs_cols: Size
    adj_x: Flag = False
    adj_y: Flag = False
    asymmetric_quantize_inputs: Literal[0] = 0


class PoolSpec(KernelSpec):
    batch_size: Size = 1
    input_n: Size | None = None  # This is only copied into a define.
    input_w: Size
    input_h: Size
    input_c: Size
    filter_w: Size
    filter_h: Size
    stride_w: Size = 1
    stride_h: Size = 1
    pad: Padding = "VALID"
    activation_min: Code | None = None
    activation_max: Code | None = None


class ElementwiseSpec(RescaledSpec):
    dst_size: Size
    input1_scale: Scale | None = None
    input2_scale: Scale | None = None
    input1_zp: Code | None = None
    input2_zp: Code | None = None


class SoftmaxSpec(KernelSpec):
    num_rows: Size
    row_size: Annotated[int, Field(ge=1, le=511)]  # A longer row can make the runtimes abort.
    input_scale: Scale | None = None
    output_data_type: Literal["int8_t", "int16_t"] | None = None


class PadSpec(KernelSpec):
    input_n: Size = 1
    input_h: Size
    input_w: Size
    input_c: Size
    pre_pad_n: Width = 0
    pre_pad_h: Width = 0
    pre_pad_w: Width = 0
    pre_pad_c: Width = 0
    post_pad_n: Width = 0
    post_pad_h: Width = 0
    post_pad_w: Width = 0
    post_pad_c: Width = 0
    pad_value: Code | None = None


class TransposeSpec(KernelSpec):
    in_dim: Annotated[list[Size], Field(min_length=2, max_length=4)]
    perm: Annotated[list[Width], Field(min_length=2, max_length=4)]


class MaximumMinimumSpec(KernelSpec):
    layer_type: Literal["maximum", "minimum"]
    batch_1: Size = 1
    height_1: Size = 1
    width_1: Size = 1
    channel_1: Size = 1
    batch_2: Size = 1
    height_2: Size = 1
    width_2: Size = 1
    channel_2: Size = 1
    pad: Padding | None = None  # This is only copied into a define.
    activation_min: Code | None = None
    activation_max: Code | None = None


class LstmSpec(KernelSpec):
    time_major: Flag = False
    batch_size: Size = 1
    time_steps: Size
    input_size: Size
    hidden_size: Size


class FamilySpec(Spec):
    """A case for a family of `jqsim.tensors`, with its arguments and the options of the operator to compute."""

    shape: Sizes
    dtype: str | None = None
    sign: str = "any"


class CombinedSpec(FamilySpec):
    operation: Literal["add", "sub", "mul", "maximum", "minimum"] = "add"
    inputs: int = 2
    constants: int = 0


class SlidingSpec(FamilySpec):
    kernel: Sizes = Field(default=[3])
    stride: Sizes = Field(default=[1])
    padding: Padding = "VALID"


class PoolingSpec(SlidingSpec):
    operation: Literal["max", "average"] = "max"


class ConvolutionSpec(SlidingSpec):
    dilation: Sizes = Field(default=[1])
    channel_multiplier: Size = 2
    bias: Flag = False


class MatmulSpec(FamilySpec):
    channel_multiplier: Size = 2


class OneHotSpec(FamilySpec):
    depth: Size | None = None


class RecurrentSpec(FamilySpec):
    cell: str = "lstm"
    units: Size | None = None


SPECS: dict[str, type[Spec]] = {
    "conv": ConvSpec,
    "depthwise_conv": DepthwiseConvSpec,
    "transpose_conv": TransposeConvSpec,
    "fully_connected": FullyConnectedSpec,
    "batch_matmul": BatchMatmulSpec,
    "avgpool": PoolSpec,
    "maxpool": PoolSpec,
    "add": ElementwiseSpec,
    "mul": ElementwiseSpec,
    "softmax": SoftmaxSpec,
    "pad": PadSpec,
    "transpose": TransposeSpec,
    "maximum_minimum": MaximumMinimumSpec,
    "lstm": LstmSpec,
    **dict.fromkeys(("elementwise", "broadcast"), CombinedSpec),
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "transpose_conv2d", "conv3d"), ConvolutionSpec),
    **dict.fromkeys(("select", "rfft2d", "complex_components", "broadcast_to"), FamilySpec),
    "pooling": PoolingSpec,
    "matmul": MatmulSpec,
    "one_hot": OneHotSpec,
    "recurrent": RecurrentSpec,
}
