#!/usr/bin/env bash
# Build TFLite Micro with CMSIS-NN's kernels for this machine, in both roundings, as the oracle for tests/record.py:
#
#   build.sh TFLITE_MICRO CMSIS_NN INCLUDE OUT
#
# The first two are checkouts. INCLUDE holds the headers of flatbuffers/ and of gemmlowp's fixedpoint/ and internal/.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) lite=$1/tensorflow/lite cmsis=$2 out=$4
mkdir -p "$out"/{lite,cmsis-nn,cmsis-nn-single,ruy/profiler}
echo 'namespace ruy::profiler { struct ScopeLabel { template <class... T> ScopeLabel(T...) {} }; }' |
  cat <(echo '#pragma once') - >"$out/ruy/profiler/instrumentation.h"
export flags="-O1 -w -fPIC -fwrapv -DNDEBUG -DCMSIS_NN -DTF_LITE_STATIC_MEMORY -I$1 -I$cmsis -I$cmsis/Include -I$3 -I$out"

# Compiles the files named on standard input into the folder $1, with the flags $2.
compile() {
  xargs -P "$(nproc)" -I{} bash -c 'gcc $flags $2 -c "$0" -o "$1/$(md5sum <<<"$0" | cut -c1-12).o"' {} "$@"
}

{
  find "$lite"/{core,schema,kernels} "$lite"/micro/{arena_allocator,memory_planner,tflite_bridge} -name '*.cc'
  find "$1/tensorflow" -path '*compiler/*' -name '*.cc'
  ls "$lite"/micro/*.cc "$lite"/micro/kernels/cmsis_nn/*.cc "$here/interpreter.cc"
  for file in "$lite"/micro/kernels/*.cc; do [ -e "$lite/micro/kernels/cmsis_nn/${file##*/}" ] || echo "$file"; done
} | grep -Ev '_test|test_|testing|kernel_runner|decode|decompress|ethosu|fake_|mock_' | compile "$out/lite" "-fno-rtti -fno-exceptions"
ar rcs "$out/lite.a" "$out"/lite/*.o

for build in cmsis-nn cmsis-nn-single; do
  define=$([ $build = cmsis-nn ] || echo -DCMSIS_NN_USE_SINGLE_ROUNDING)
  find "$cmsis/Source" -name '*.c' | grep -Ev '_f(16|32|lt)' | compile "$out/$build" "$define"
  g++ -shared -Wl,-u,start,--no-undefined "$out/lite.a" "$out/$build"/*.o -o "$out/$build.so"
done
