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

// `holders` are the modules whose methods are running, outermost first, and end with the one to
// name. `enclosing` is the id of the module whose call this call is inside.
Id name_module(Lane& lane, std::span<PyObject* const> holders, Id enclosing, OnModuleFound found);

// A submodule that the TorchScript interpreter runs. The reader works out its whole path.
Id name_submodule(Lane& lane, Id within, std::string_view path);

// The sampler cannot name a module, and looks up what other threads have named. A chain is the
// modules whose calls are on a stack, outermost first. These three need no GIL.
uint64_t extend_chain(uint64_t chain, const void* module);
void publish_chain(uint64_t chain, Id module);
Id published_module(uint64_t chain);

void forget_modules();

}  // namespace tapeline
