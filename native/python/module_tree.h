// Reads how `nn.Module` instances hold one another. Needs the GIL, and runs no Python code.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "python/cpython.h"

namespace tapeline {

// A model has the same names with and without DDP, FSDP, checkpointing or torch.compile. Some of
// those put a module around it, and others give it a class that they derive from its own.
PyObject* unwrapped(PyObject* module);
std::string class_of(PyObject* module);

bool is_scripted(PyObject* module);
bool training_of(PyObject* module);
bool has_own_parameters(PyObject* module);

struct Member {
  PyObject* module;
  std::string path;
};

std::string joined(std::string_view path, std::string_view name);
std::string_view parent_of(std::string_view path);

struct Tree {
  std::vector<Member> members;  // each once, with the path that named_modules() gives it
  std::vector<Member> repeats;  // the other paths at which they were met
};
Tree tree_of(PyObject* root, const std::string& root_path);

// The modules on the nearest way down from `caller` to `layer`, which comes last. Empty if there is
// no way. Where several items of a list lead there, the index is "*" and the item is null.
std::vector<Member> way_down(const Member& caller, PyObject* layer);

}  // namespace tapeline
