"""Which tests run when. Nearly all of their time goes to tracing and compiling, and CI has 20 minutes on two cores."""

import re

# Tracing, fusion, float rounding and the high multiply differ most between versions of JAX.
OLDEST = re.compile(
    r"test_(scales|rescale|casts)\.py"
    r"|test_no_integer_differs\[(mean|softmax|quantize)\]|test_training_derives_what_vela"
)

# These compile thousands of small programs and run each once, so they go without LLVM's optimizer. The self-test, the
# published models and the tests of arithmetic and of training always run the optimized code that users get.
UNOPTIMIZED = re.compile(
    r"test_(targets|capture|fine_tuning|tosa|vectors|rules|custom_targets|random_models|commands|cmsis_nn|vela|tensors"
    r"|loading|files|projects|bitserial)\.py"
)

# Slow tests that only `pytest -m ""` runs, by file. Most have a relative that always runs, and the self-test holds
# every operator and target to recorded answers.
_THOROUGH = {
    "targets": [
        r".*\[(transposed_conv|lstm|sub)\]",
        r"arm_targets\[(conv|depthwise_conv|fully_connected|add|mul|batch_matmul|softmax|requantize)\]",
        r"every_row.*\[(fully_connected|depthwise_conv)",
    ],
    "corpus": [
        r".*\[(movenet|deeplab|mobilenet_v2|okay_nabu|dtln|person_detect|keyword_scrambled-)",
        r".*\[(mnist_lstm|tiny_vww)-litert|.*\[mobilenet_v1_uint8-litert-xnnpack|seanet_goldens\[1",
    ],
    "capture": [
        r"functions\[(squeeze|many parts|by hand|einsums|a scale for|bfloat16|other clamps|bilinear|explicit|odd)",
        r"functions\[(batch|six axes|fixed|weight norm|a tensor read|reductions|groups)",
        r"functions\[(library|channels first|max pools)|nnx_layers\[(1-D|transposed|norms)",
    ],
    "training": ["29_residual", "gradients_point", "rows_sharded", "branches_of"],
    "fine_tuning": ["each_runtime_serves", r"a_short_fine_tune.*\[(int16|uint8)", r"no_training.*mobilenet"],
    "cmsis_nn": [r"every_golden.*\[(conv|lstm|depthwise_conv)\]"],
    "rules": [r"16x8\[tosa", "bounded_sums", "narrow_types_train", "mixed_types"],
    "vectors": ["cmsis_nns_own_plan"],
    "tosa": [r"a_model_trained.*\[(cmsis-nn|tosa-single)", "a_config_trains_a_3d", r"mlperf.*(vww|resnet8)"],
    "vela": [r"each_function.*\[advanced", r"the_shipped_configs.*\[(fashion|digits)"],
    "custom_targets": [r"no_integer_differs.*int16\]"],
    "loading": [r"a_changed_byte.*\[[012]\]"],
    "random_models": [r".*\[(?!2\])"],
    "projects": ["an_autoencoder"],
}
THOROUGH = re.compile("|".join(rf"test_{file}\.py::test_({'|'.join(tests)})" for file, tests in _THOROUGH.items()))
