// The boundary between tapeline's extension (the host) and the shim. The two are compiled at
// different times, perhaps with different C++ ABIs, so only plain data crosses it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/format.h"

namespace tapeline {

struct Description {
  std::string_view name, shapes, dtypes, args;
};

struct TensorOutline {
  uint64_t key;  // equal for tensors with equal description; 0 if there is to be none
  int64_t first_size;
  uint32_t rank;
  int dtype;
  bool is_floating;
  bool has_sizes;  // a nested tensor has none
};

struct ScriptFrame {
  std::string_view file, function;
  int line;
};

// Where the TorchScript interpreter is. Frames are outermost first.
struct ScriptPosition {
  const ScriptFrame* frames;
  size_t count;
  std::string_view module_path;
};

// A call of TorchScript from Python, and the path from its module to the one that it has forked.
struct ScriptCaller {
  Id stack = 0, module = 0;
  std::string_view forked_path;
  bool knows_layers = false;  // the interpreter's module path starts at the end of `forked_path`
};

struct TorchEvent {
  uint64_t key;  // equal for events with equal kind and description
  const void* token;
  LabelKind kind;
  uint32_t flags;
  uint32_t link;
  bool asynchronous;
};

struct RangeHandle {
  uint64_t opaque[3];
};

struct Host {
  // Operators end on the thread where they began, and are found again by their token.
  void (*begin_operator)(const TorchEvent&);
  void (*end_operator)(const void* token);
  RangeHandle (*begin_range)(const TorchEvent&);
  void (*end_range)(const RangeHandle&);
  void (*allocated)(const void* address, size_t bytes);
  void (*freed)(const void* address);
  // A block that was not seen being made: before the recording, or just by another allocator.
  void (*found)(const void* address, size_t bytes, bool is_from_before);
  void (*has_role)(const void* address, Role role, Id module);
  // Runs `body` and notes how long it took. Returns how many calls to let pass before the next.
  int (*time)(RecorderTask, void (*body)(void*), void* argument);
};

// A callback of its own for each of these, so that they cost nothing while they are off.
struct DeviceHost {
  // Returns 0 if the operator is not timed, and else what end_timing needs.
  uint64_t (*begin_timing)(const void* token, const char* name, int type, int device);
  void (*end_timing)(uint64_t timing);
  uint64_t (*begin_nvtx)(std::string_view text, bool nests);
  void (*end_nvtx)(uint64_t range);
};

// Torch's devices, by their c10::DeviceType. Each function returns an error's text, or null.
struct TorchDevices {
  const char* (*type_named)(const char* name, int* type);
  const char* (*current)(int type, int* device);
  const char* (*current_stream)(int type, int device, int64_t* stream, bool* is_capturing);
  const char* (*record)(int type, int device, int64_t stream, void** event);
  const char* (*is_finished)(int type, int device, void* event, bool* answer);
  const char* (*elapsed_ms)(int type, int device, void* from, void* to, double* ms);
  const char* (*synchronize)(int type, int device);
};

// What the views in a result point to lasts until the thread's next call.
struct Shim {
  // Once attached, it sees the frees of known blocks. All else needs see_operators(true).
  void (*attach)(const Host*, bool shapes, bool memory);
  void (*see_operators)(bool);
  void (*detach)();
  Description (*describe)(const void* token);
  TensorOutline (*outline_tensor)(const void* tensor_impl);
  Description (*describe_tensor)(const void* tensor_impl);
  ScriptPosition (*script_position)();
  // For threads with no Python. The tokens are those of events that are beginning.
  bool (*is_in_parallel_region)();
  void (*note_script_caller)(const void* token, Id stack, Id module);
  ScriptCaller (*script_caller)(const void* token);
  void (*adopt)(const void* tensor_impl, Role role);
  void (*note_parameter)(const void* tensor_impl, Id module);
  void (*poll)();  // for frees that nothing reports; from any thread
  // Runs `function` so that reading a tensor's attributes calls no Python override.
  void (*without_overrides)(void (*function)(void*), void* argument);
  // Null turns each off. Timing must be turned on after see_operators(), whose spans it refers to.
  void (*time_operators)(const DeviceHost*);
  void (*send_to_nvtx)(const DeviceHost*, bool shapes);
  const TorchDevices* devices;
};

inline constexpr char kShimEntryPoint[] = "tapeline_shim";

// The second shim, which needs CUDA's headers. Its calls come with the allocator's lock held.
struct CudaMemoryHost {
  void (*allocated)(const void* address, size_t bytes, int device);
  void (*freed)(const void* address);
  void (*found)(const void* address, size_t bytes, int device);
  void (*reserved)(int64_t bytes, int device);
  void (*ran_out)(size_t bytes, size_t free_bytes, int device);
};

// Only once CUDA is initialised. Null turns it off. Returns an error's text, or null.
using WatchCudaMemory = const char* (*)(const CudaMemoryHost*);
inline constexpr char kCudaMemoryEntryPoint[] = "tapeline_watch_cuda_memory";

}  // namespace tapeline
