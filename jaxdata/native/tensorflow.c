// Connects the kernels to TensorFlow. It registers each one as an op when `tf.load_op_library`
// opens this library, and passes tensors and errors between the two when an op runs.
#include "tensorflow.h"

#include <dlfcn.h>
#include <stdio.h>

#include "pool.h"

const char OUT_OF_MEMORY[] = "jaxdata: out of memory";
const char BAD_ARGUMENTS[] = "jaxdata: a kernel was given arguments that do not fit each other";

// The functions of TensorFlow's C API that this file calls: the result type, the name without its
// "TF_" prefix, and the parameter types. TensorFlow's opaque handles are all `void *` here.
#define API(X)                                                                              \
  X(void *, NewStatus, void)                                                                \
  X(void, DeleteStatus, void *)                                                             \
  X(int, GetCode, void *)                                                                   \
  X(const char *, Message, void *)                                                          \
  X(void, SetStatus, void *, int, const char *)                                             \
  X(void *, NewOpDefinitionBuilder, const char *)                                           \
  X(void, OpDefinitionBuilderAddAttr, void *, const char *)                                 \
  X(void, OpDefinitionBuilderAddInput, void *, const char *)                                \
  X(void, OpDefinitionBuilderSetIsStateful, void *, bool)                                   \
  X(void, OpDefinitionBuilderAddOutput, void *, const char *)                               \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, void *, void (*)(void *, void *))   \
  X(void, ShapeInferenceContextSetUnknownShape, void *, void *)                             \
  X(void, RegisterOpDefinition, void *, void *)                                             \
  X(void *, NewKernelBuilder, const char *, const char *, void *, void (*)(void *, void *), \
    void *)                                                                                 \
  X(void, RegisterKernelBuilder, const char *, void *, void *)                              \
  X(void, OpKernelContext_Failure, void *, void *)                                          \
  X(int, NumInputs, void *)                                                                 \
  X(int, NumOutputs, void *)                                                                \
  X(void, GetInput, void *, int, void **, void *)                                           \
  X(int, ExpectedOutputDataType, void *, int)                                               \
  X(size_t, DataTypeSize, int)                                                              \
  X(void *, AllocateOutput, void *, int, int, const int64_t *, int, size_t, void *)         \
  X(void *, NewTensor, int, const int64_t *, int, void *, size_t,                           \
    void (*)(void *, size_t, void *), void *)                                               \
  X(void, SetOutput, void *, int, void *, void *)                                           \
  X(void *, TensorData, void *)                                                             \
  X(size_t, TensorByteSize, void *)                                                         \
  X(int64_t, TensorElementCount, void *)                                                    \
  X(int, NumDims, void *)                                                                   \
  X(int64_t, Dim, void *, int)                                                              \
  X(void, DeleteTensor, void *)                                                             \
  X(void, StringCopy, void *, const void *, size_t)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
API(DECLARE)

enum { OK = 0, INVALID_ARGUMENT = 3 };  // These are values of TF_Code.

struct Context {
  void *op;      // The TF_OpKernelContext.
  void *status;  // A TF_Status, which holds the first failure of this call.
  const Tensor *inputs;
  int input_count;
};

static bool failed(const Context *context) { return GetCode(context->status) != OK; }

static void fail(Context *context, const char *message) {
  if (!failed(context)) SetStatus(context->status, INVALID_ARGUMENT, message);
}

// Reads the status that a call of TensorFlow's has just set. A failure keeps TensorFlow's message,
// and becomes an InvalidArgumentError like every other failure of a kernel.
static bool succeeded(Context *context, const char *action, int index) {
  if (!failed(context)) return true;
  char message[1024];
  snprintf(message, sizeof message, "jaxdata: TensorFlow could not %s %d: %s", action, index,
           Message(context->status));
  SetStatus(context->status, INVALID_ARGUMENT, message);
  return false;
}

// Describes a TF_Tensor and deletes the handle. The op's context keeps the buffer alive.
static Tensor unwrap(void *handle) {
  Tensor tensor = {
      TensorData(handle), TensorElementCount(handle), TensorByteSize(handle), NumDims(handle), {0}};
  for (int i = 0; i < tensor.rank && i < 4; i++) tensor.dims[i] = Dim(handle, i);
  DeleteTensor(handle);
  return tensor;
}

Tensor input(Context *context, int index) {
  if (index >= 0 && index < context->input_count) return context->inputs[index];
  fail(context, BAD_ARGUMENTS);
  return (Tensor){0};
}

int input_count(Context *context) { return context->input_count; }
int output_count(Context *context) { return NumOutputs(context->op); }

// Returns the size of a tensor in bytes, or -1 for a shape that would make TensorFlow abort.
static int64_t size_of(int type, const int64_t *dims, int rank) {
  int64_t bytes = DataTypeSize(type);
  for (int i = 0; i < rank; i++)
    if (dims[i] < 0 || __builtin_mul_overflow(bytes, dims[i], &bytes)) return -1;
  return bytes;
}

Tensor output(Context *context, int index, const int64_t *dims, int rank) {
  enum { POOLED_BYTES = 1 << 20 };
  int type = ExpectedOutputDataType(context->op, index);
  int64_t bytes = size_of(type, dims, rank);
  if (bytes < 0) fail(context, BAD_ARGUMENTS);
  // A further call of TensorFlow's would overwrite the status.
  if (failed(context)) return (Tensor){0};

  void *handle;
  if (bytes < POOLED_BYTES) {
    handle = AllocateOutput(context->op, index, type, dims, rank, bytes, context->status);
  } else {
    size_t capacity;
    void *data = pool_take(bytes, &capacity);
    handle = data ? NewTensor(type, dims, rank, data, bytes, pool_give, (void *)capacity) : NULL;
    if (handle) SetOutput(context->op, index, handle, context->status);
  }
  Tensor tensor = handle ? unwrap(handle) : (Tensor){0};
  return succeeded(context, "make output", index) ? tensor : (Tensor){0};
}

bool output_string(Context *context, int index, const void *data, size_t size) {
  Tensor tensor = output(context, index, NULL, 0);
  if (tensor.data) StringCopy(tensor.data, data, size);
  return tensor.data;
}

// Runs a kernel for one call of its op. The inputs are all read first, so that a kernel never
// starts with one missing.
static void run(Kernel *kernel, void *op) {
  int count = NumInputs(op);
  Tensor inputs[count + 1];  // C has no empty arrays.
  Context context = {op, NewStatus(), inputs, count};
  for (int i = 0; i < count; i++) {
    void *handle = NULL;
    GetInput(op, i, &handle, context.status);
    if (!succeeded(&context, "read input", i)) break;
    inputs[i] = unwrap(handle);
  }
  const char *message = failed(&context) ? NULL : kernel(&context);
  if (message) fail(&context, message);
  if (failed(&context)) OpKernelContext_Failure(op, context.status);
  DeleteStatus(context.status);
}

// Says why the ops could not be registered, and is empty if they were. Code that runs while a
// library loads cannot return an error, so `host/runtime.py` reads this afterwards.
__attribute__((visibility("default"))) char jaxdata_load_error[1024];

// Registers an op and its CPU kernel, and returns whether TensorFlow accepted both. `parts` is an
// op's description from OPS, followed by NULL.
static bool add_op(const char *name, void (*compute)(void *, void *), const char **parts) {
  void *op = NewOpDefinitionBuilder(name), *status = NewStatus();
  for (; *parts; parts++) {
    if (**parts == '<') OpDefinitionBuilderAddInput(op, *parts + 1);
    if (**parts == '>') OpDefinitionBuilderAddOutput(op, *parts + 1);
    if (**parts == '=') OpDefinitionBuilderAddAttr(op, *parts + 1);
    if (**parts == '!') OpDefinitionBuilderSetIsStateful(op, true);
  }
  OpDefinitionBuilderSetShapeInferenceFunction(op, ShapeInferenceContextSetUnknownShape);
  RegisterOpDefinition(op, status);
  if (GetCode(status) == OK)
    RegisterKernelBuilder(name, NewKernelBuilder(name, "CPU", NULL, compute, NULL), status);
  bool accepted = GetCode(status) == OK;
  if (!accepted)
    snprintf(jaxdata_load_error, sizeof jaxdata_load_error, "it refused the op %s: %s", name,
             Message(status));
  DeleteStatus(status);
  return accepted;
}

// Each entry of OPS is an op's name, the name of its kernel without "_kernel", and its description.
// "<" starts an input, ">" an output and "=" an attribute, each in TensorFlow's own notation. "!"
// marks a stateful op, whose calls TensorFlow may neither merge nor leave out.
#define ROWS "<table: int64", "<source: int32", "<index: int32"
#define CROPS ROWS, "<how: int32", "<shapes: int32", "<fills: int32"
#define MASKS "<how: int32", "<size: int32", "<fill: dtype", ">result: dtype", "=dtype: type"
#define MAPS "<how: int32", "<form: int32", ">result: dtype", "=dtype: type"
#define OPS(X)                                                                                  \
  X(Gather, gather, ROWS, "<window: int32", "<shape: int64", ">rows: dtype", "=dtype: type")    \
  X(Window, window, "<images: uint8", "<window: int32", "<shape: int64", ">result: uint8")      \
  X(Resize, resize, "<images: uint8", "<how: int32", "<size: int32", "<fill: int32",            \
    ">result: uint8")                                                                           \
  X(Transform, transform, "<images: uint8", "<table: float", "<fill: uint8", ">result: uint8")  \
  X(ReadMasks, read_masks, ROWS, "<sizes: uint32", MASKS)                                       \
  X(MoveMasks, move_masks, "<masks: dtype", MASKS)                                              \
  X(WarpMasks, warp_masks, "<masks: dtype", MASKS)                                              \
  X(ReadMaps, read_maps, ROWS, "<sizes: uint32", MAPS)                                          \
  X(ResizeMaps, resize_maps, "<maps: given", MAPS, "=given: type")                              \
  X(WarpMaps, warp_maps, "<maps: float", "<table: float", ">result: float")                     \
  X(Blank, blank, "!", "<shape: int64", ">batch: dtype", "=dtype: type = DT_UINT8")             \
  X(Place, place, "!", "<batch: dtype", "<first: int32", "<piece: dtype", "=dtype: type")       \
  X(Pad, pad, ROWS, "<fill: dtype", "<shape: int64", ">rows: dtype", ">lengths: int32",         \
    "=dtype: type")                                                                             \
  X(Replay, replay, "<tape: uint32", "<sizes: int32", "<tables: given", ">results: made",       \
    "=given: list(type)", "=made: list(type)")                                                  \
  X(Layouts, layouts, ">text: string")                                                          \
  X(Clock, clock, "!", ">seconds: double")                                                      \
  X(Sizes, sizes, ROWS, ">sizes: uint32")                                                       \
  X(Advise, advise, "!", ROWS)                                                                  \
  X(Decode, decode, "!", CROPS, ">seconds: double", ">left: int32", ">images: results * uint8", \
    "=results: int")                                                                            \
  X(Open, open, CROPS, "<slot: int32", ">data: string", ">decoder: int32", ">box: int32")       \
  X(Patch, patch, "!", CROPS, "<slot: int32", "<pixels: uint8", "<images: results * uint8",     \
    "=results: int")

#define ENTRY(Name, name, ...) \
  static void name##_entry(void *state, void *op) { run(name##_kernel, op); }
OPS(ENTRY)

// Returns the address of a function in the TensorFlow that this process has loaded, or NULL.
static void *find_function(const char *name) {
#ifdef __APPLE__
  return dlsym(RTLD_DEFAULT, name);
#else
  // Before TensorFlow 2.22, the functions for strings are in the second library.
  const char *libraries[] = {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"};
  void *function = NULL;
  for (int i = 0; i < 2 && !function; i++) {
    void *library = dlopen(libraries[i], RTLD_LAZY | RTLD_NOLOAD);
    if (library) function = dlsym(library, name);
  }
  return function;
#endif
}

static bool look_up(void **function, const char *name) {
  if (!(*function = find_function(name)))
    snprintf(jaxdata_load_error, sizeof jaxdata_load_error, "it has no C function %s", name);
  return *function;
}

// Runs when this library loads, and stops at the first failure.
__attribute__((constructor)) static void start(void) {
#define FIND(result, name, ...) \
  if (!look_up((void **)&name, "TF_" #name)) return;
  API(FIND)
#define ADD(Name, name, ...) \
  if (!add_op("Jaxdata" #Name, name##_entry, (const char *[]){__VA_ARGS__, NULL})) return;
  OPS(ADD)
}
