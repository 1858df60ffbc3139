// One TFLite Micro interpreter at a time, behind a C interface for tests/runtimes.py.
#include <cstring>

#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

using namespace tflite;

alignas(16) static uint8_t arena[1 << 25], file[1 << 25], resolver[sizeof(MicroMutableOpResolver<64>)],
    storage[sizeof(MicroInterpreter)];
static MicroInterpreter* interpreter;

extern "C" int start(const char* data, int size) {
  auto& ops = *new (resolver) MicroMutableOpResolver<64>;
  ops.AddAdd(); ops.AddArgMax(); ops.AddAssignVariable(); ops.AddAveragePool2D(); ops.AddBatchMatMul();
  ops.AddBroadcastTo(); ops.AddCallOnce(); ops.AddCast(); ops.AddConcatenation(); ops.AddConv2D();
  ops.AddDepthwiseConv2D(); ops.AddDequantize(); ops.AddDiv(); ops.AddExpandDims(); ops.AddFullyConnected();
  ops.AddGather(); ops.AddGatherNd(); ops.AddHardSwish(); ops.AddLeakyRelu(); ops.AddLogistic(); ops.AddMaxPool2D();
  ops.AddMaximum(); ops.AddMean(); ops.AddMinimum(); ops.AddMul(); ops.AddPack(); ops.AddPad(); ops.AddPadV2();
  ops.AddPrelu(); ops.AddQuantize(); ops.AddReadVariable(); ops.AddReduceMax(); ops.AddRelu(); ops.AddRelu6();
  ops.AddReshape(); ops.AddResizeBilinear(); ops.AddResizeNearestNeighbor(); ops.AddRsqrt(); ops.AddSelectV2();
  ops.AddShape(); ops.AddSlice(); ops.AddSoftmax(); ops.AddSplit(); ops.AddSplitV(); ops.AddSqrt();
  ops.AddSquaredDifference(); ops.AddSqueeze(); ops.AddStridedSlice(); ops.AddSub(); ops.AddSum(); ops.AddSvdf();
  ops.AddTanh(); ops.AddTranspose(); ops.AddTransposeConv(); ops.AddUnidirectionalSequenceLSTM(); ops.AddUnpack();
  ops.AddVarHandle();
  memcpy(file, data, size);
  memset(arena, 0, 1 << 20);
  auto* allocator = MicroAllocator::Create(arena, sizeof arena);
  auto* variables = MicroResourceVariables::Create(allocator, 64);
  interpreter = new (storage) MicroInterpreter(GetModel(file), ops, allocator, variables);
  return interpreter->AllocateTensors();
}

extern "C" int invoke() { return interpreter->Invoke(); }

extern "C" void set_input(int i, const char* data, int size) { memcpy(interpreter->input(i)->data.raw, data, size); }

extern "C" void get_output(int i, char* data, int size) { memcpy(data, interpreter->output(i)->data.raw, size); }
