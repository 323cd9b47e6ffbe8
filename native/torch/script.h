// Scripted modules have no Python frames, so their lines and layers come from the interpreter.
#pragma once

#include <torch/csrc/jit/frontend/source_range.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <string>
#include <vector>

#include "torch/host.h"

namespace tapeline {

// Turns "TOP(Net)::forward.0(Block)::forward.SELF(Block)::helper" into "0(Block)".
inline void append_module_path(std::string_view hierarchy, std::string& path) {
  while (!hierarchy.empty()) {
    const size_t open = hierarchy.find('('), close = hierarchy.find(')');
    if (close == hierarchy.npos) return;
    const std::string_view name = hierarchy.substr(0, open);
    if (name != "TOP" && name != "SELF" && !name.ends_with("UNKNOWN") &&
        !name.starts_with("UNKNOWN") && !name.starts_with("CALL_FUNCTION")) {
      (path.empty() ? path : path += '.') += hierarchy.substr(0, close + 1);
    }
    const size_t dot = hierarchy.find('.', close);
    hierarchy.remove_prefix(dot == hierarchy.npos ? hierarchy.size() : dot + 1);
  }
}

inline ScriptPosition script_position() {
  thread_local std::vector<torch::jit::StackEntry> entries;
  thread_local std::vector<ScriptFrame> frames;
  thread_local std::string path;
  entries = torch::jit::currentCallstack();
  frames.clear();
  path.clear();
  for (const torch::jit::StackEntry& entry : entries) {
    const auto& source = entry.range.source();
    if (!source || !source->filename()) continue;
    const size_t line =
        source->lineno_to_source_lineno(source->lineno_for_offset(entry.range.start()));
    // StackEntry::filename holds the function's name.
    frames.push_back({*source->filename(), entry.filename, static_cast<int>(line)});
  }
  // The interpreter lists the innermost frame first.
  std::reverse(frames.begin(), frames.end());
  for (const std::string& part : torch::jit::currentModuleHierarchy()) {
    append_module_path(part, path);
  }
  return {frames.data(), frames.size(), path};
}

}  // namespace tapeline
