// The extension's side of the torch shim: loads it, and turns its events into records.
#pragma once

#include "python/cpython.h"
#include "torch/host.h"

namespace tapeline {

// attach_torch, detach_torch and adopt_tensor.
extern PyMethodDef torch_host_functions[];

extern const Host kHost;
bool load_shim(const char* path);  // or sets a Python error
void follow_detail_in_torch();
const Shim* loaded_shim();  // null until then
bool is_shim_attached();

// The TensorImpl of a tensor, and null for any other object. Needs an attached shim, and no GIL.
const void* tensor_in(PyObject* object);

}  // namespace tapeline
