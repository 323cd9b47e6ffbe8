// Names `nn.Module` instances by their path within a model. Naming needs the GIL, and
// holds modules by weak reference only.
#pragma once

#include <span>
#include <string_view>

#include "core/lane.h"
#include "python/cpython.h"

namespace tapeline {

// Called once for each module of a newly seen model, with the module's id.
using OnModuleFound = void (*)(PyObject* module, Id id);

// A module that has a method running.
struct Holder {
  PyObject* module;
  bool is_called;  // through Module.__call__, and not as `module.method()`
};

struct ModuleName {
  Id id = 0;
  Id of_chain = 0;         // as far as the called holders alone tell
  bool is_shared = false;  // it has several paths, and is named by that of this call
};

// `holders` are outermost first, and end with the one to name, which is called. `enclosing` is the
// module whose call this call is inside.
ModuleName name_module(Lane& lane, std::span<const Holder> holders, const ModuleName& enclosing,
                       OnModuleFound found);

// A submodule that the TorchScript interpreter runs. The reader works out its whole path.
Id name_submodule(Lane& lane, Id within, std::string_view path);

// The sampler cannot name a module, and looks up what other threads have named. A chain is the
// modules whose calls are on a stack, outermost first. These three need no GIL.
uint64_t extend_chain(uint64_t chain, const void* module);
void publish_chain(uint64_t chain, Id module);
Id published_module(uint64_t chain);

void forget_modules();

}  // namespace tapeline
