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
};

// What the views in a result point to lasts until the thread's next call.
struct Shim {
  void (*attach)(const Host*, bool shapes, bool memory);
  void (*detach)();
  Description (*describe)(const void* token);
  ScriptPosition (*script_position)();
  void (*adopt)(const void* tensor_impl, Role role);
  void (*note_parameter)(const void* tensor_impl, Id module);
  void (*poll)();  // for frees that nothing reports; from any thread
  // Runs `function` so that reading a tensor's attributes calls no Python override.
  void (*without_overrides)(void (*function)(void*), void* argument);
};

inline constexpr char kShimEntryPoint[] = "tapeline_shim";

}  // namespace tapeline
