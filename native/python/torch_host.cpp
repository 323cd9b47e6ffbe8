#include "python/torch_host.h"

#include <algorithm>
#include <bit>

#include "core/recorder.h"
#include "core/stopwatch.h"
#include "python/awaits.h"
#include "python/handover.h"
#include "python/lifetimes.h"
#include "python/objects.h"
#include "python/sampler.h"
#include "python/stacks.h"
#include "torch/host.h"

namespace tapeline {
namespace {

const Shim* shim = nullptr;
PyObject* tensor_impl_getter = nullptr;  // the descriptor of Tensor._cdata
bool records_memory = false;
std::atomic<bool> is_attached{false};

[[gnu::cold]] Id define_label(Lane& lane, const TorchEvent& event) {
  const Description text = shim->describe(event.token);
  return lane.define_label(event.key, event.kind, text.name, text.shapes, text.dtypes, text.args);
}

[[gnu::always_inline]] inline OpenSpan* begin(Lane& lane, const TorchEvent& event, Event kind) {
  const Id known = lane.find_in_turn(event.key, InternCache::kLabels);
  const Id label = known ? known : define_label(lane, event);
  const bool with_stack = stack_settings.enabled.load(std::memory_order_relaxed);
  const bool needs_frame =
      with_stack || kind == Event::kRange || lane.has_owners() || !lane.thread_is_named;
  const cpython::Frame* frame = needs_frame ? cpython::current_frame() : nullptr;
  const OpenSpan* top = lane.top();
  Placement placement;
  // A script that waited is ended by another thread, and may look open as the next call begins.
  if (python_is_still_at(top, frame) && !(top->flags & event.flags & kRunsScript)) {
    placement.stack = top->stack;
    placement.resumed = top->resumed;
    if (with_stack && top->flags & kRunsScript) [[unlikely]] {
      const Id module = module_of_stack(lane, top->stack);
      placement.stack = extend_stack(lane, top->stack, module, shim->script_position());
    }
  } else if (needs_frame) {
    placement = place(lane, frame, event.flags & kRunsScript ? Event::kOperator : kind);
    if (with_stack && !frame) [[unlikely]] {
      placement.stack = borrow_stack(lane, *shim, event);
    } else if (with_stack && event.flags & kRunsScript) [[unlikely]] {
      shim->note_script_caller(event.token, placement.stack,
                               module_of_stack(lane, placement.stack));
    }
  }
  if (with_stack && kind == Event::kOperator) lend_stack(lane, event.token, placement.stack);
  placement.flags |= event.flags;
  placement.detached = event.asynchronous;
  const bool is_range = kind == Event::kRange;
  const uint32_t link =
      is_range && event.flags & kStepsOptimizer ? stepping_optimizer(frame) : event.link;
  OpenSpan* span = lane.begin(label, placement, is_range ? nullptr : event.token, link);
  // A user's range outlives the frame that opened it, and a later frame can have its address.
  if (span && frame && event.kind != LabelKind::kUser) {
    span->frame = frame;
    span->instruction = cpython::instruction_of(*frame);
  }
  return span;
}

void begin_operator(const TorchEvent& event) {
  if (Lane* lane = current_lane()) contained(*lane, [&] { begin(*lane, event, Event::kOperator); });
}

void end_operator(const void* token) {
  const Stopwatch watch(RecorderTask::kEndOperator);
  const Tick tick = now();
  if (Lane* lane = current_lane()) {
    lane->end_matching(token, tick);
    end_loan(*lane, token);
  }
}

RangeHandle begin_range(const TorchEvent& event) {
  Lane* lane = current_lane();
  if (!lane) return {};
  OpenSpan* span = contained(*lane, [&] { return begin(*lane, event, Event::kRange); });
  contained(*lane, [&] { follow_owner(*lane, span); });
  return std::bit_cast<RangeHandle>(handle_of(*lane, span));
}

void end_range(const RangeHandle& handle) { end_span(std::bit_cast<SpanHandle>(handle)); }

uint64_t number_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

void allocated(const void* address, size_t bytes) {
  const Stopwatch watch(RecorderTask::kAllocate);
  Lane* lane = current_lane();
  if (!lane) return;
  contained(*lane, [&] {
    const cpython::Frame* frame = cpython::current_frame();
    const OpenSpan* span = lane->top();
    Id stack = span ? span->stack : 0;
    if (frame && !python_is_still_at(span, frame)) {
      const Placement placement = place(*lane, frame, Event::kAllocation);
      stack = placement.stack;
      span = lane->enclosing(placement.resumed);
    } else if (!frame && !span && shim->is_in_parallel_region()) {
      stack = stack_lent_to_pool(*lane);
    }
    lane->allocations.append(
        AllocationRecord{now(), number_of(address), bytes, span ? span->start : 0, stack});
  });
}

void freed(const void* address) {
  const Stopwatch watch(RecorderTask::kFree);
  if (Lane* lane = current_lane()) lane->frees.append(FreeRecord{now(), number_of(address)});
}

// Several tensors can share one storage.
bool is_news(Lane& lane, uint64_t key) {
  if (lane.find(key)) return false;
  lane.remember(key, 1);
  return true;
}

void found(const void* address, size_t bytes, bool is_from_before) {
  Lane* lane = current_lane();
  if (!lane || (is_from_before && !is_news(*lane, key_of(Key::kRole, address)))) return;
  const Tick tick = is_from_before ? lane->tape().tick_of_found() : now();
  lane->allocations.append(AllocationRecord{tick, number_of(address), bytes, 0, 0});
}

void has_role(const void* address, Role role, Id module) {
  Lane* lane = current_lane();
  const auto role_number = static_cast<uint32_t>(role);
  if (lane && address &&
      is_news(*lane, key_of(Key::kRole, address, uint64_t{module} << 32 | role_number))) {
    lane->note(NoteKind::kRole, {static_cast<int64_t>(now()),
                                 static_cast<int64_t>(number_of(address)), role_number, module});
  }
}

const void* impl_of(PyObject* tensor) {
  struct Call {
    PyObject* tensor;
    Owned address;
  } call{tensor, nullptr};
  shim->without_overrides(
      [](void* argument) {
        auto& call = *static_cast<Call*>(argument);
        call.address.reset(
            Py_TYPE(tensor_impl_getter)->tp_descr_get(tensor_impl_getter, call.tensor, nullptr));
      },
      &call);
  const void* impl = call.address ? PyLong_AsVoidPtr(call.address.get()) : nullptr;
  PyErr_Clear();
  return impl;
}

void note_parameters(PyObject* module, Id id) {
  if (!records_memory) return;
  for (const char* group : {"_parameters", "_buffers"}) {
    PyObject *tensors = own_attribute(module, group), *name, *tensor;
    if (!tensors || !PyDict_Check(tensors)) continue;
    for (Py_ssize_t at = 0; PyDict_Next(tensors, &at, &name, &tensor);) {
      if (const void* impl = impl_of(tensor)) shim->note_parameter(impl, id);
    }
  }
}

PyObject* know_modules(PyObject*, PyObject* args) {
  PyObject *module_type, *module_call;
  if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &module_type, &module_call)) return nullptr;
  if (!stack_settings.module_type) {
    // Kept for good, as torch itself is.
    stack_settings.module_type = reinterpret_cast<PyTypeObject*>(Py_NewRef(module_type));
    stack_settings.on_module_found = note_parameters;
    if (PyCode_Check(module_call)) {
      stack_settings.module_call = reinterpret_cast<PyCodeObject*>(Py_NewRef(module_call));
    }
  }
  Py_RETURN_NONE;
}

// The sampler cannot name a module, and relies on the running thread having placed an event there.
PyObject* name_running_modules(PyObject*, PyObject*) {
  if (Lane* lane = is_in_full() ? current_lane() : nullptr) {
    contained(*lane, [&] { place(*lane, cpython::current_frame(), Event::kPoint); });
  }
  Py_RETURN_NONE;
}

PyObject* attach_torch(PyObject*, PyObject* args) {
  const char* path;
  PyObject* getter;
  int shapes, memory;
  if (!PyArg_ParseTuple(args, "yOpp", &path, &getter, &shapes, &memory) || !load_shim(path)) {
    return nullptr;
  }
  if (!tensor_impl_getter) tensor_impl_getter = Py_NewRef(getter);
  records_memory = memory;
  is_attached = true;
  shim->attach(&kHost, shapes, memory);
  follow_detail_in_torch();
  poll_for_frees = memory ? shim->poll : nullptr;
  Py_RETURN_NONE;
}

PyObject* detach_torch(PyObject*, PyObject*) {
  poll_for_frees = nullptr;
  records_memory = is_attached = false;
  if (shim) shim->detach();
  Py_RETURN_NONE;
}

PyObject* adopt_tensor(PyObject*, PyObject* args) {
  PyObject* tensor;
  int role;
  if (!PyArg_ParseTuple(args, "Oi", &tensor, &role)) return nullptr;
  if (const void* impl = tensor_impl_getter ? impl_of(tensor) : nullptr)
    shim->adopt(impl, static_cast<Role>(role));
  Py_RETURN_NONE;
}

}  // namespace

const Host kHost = {begin_operator, end_operator, begin_range, end_range,      allocated,
                    freed,          found,        has_role,    Stopwatch::time};

bool load_shim(const char* path) {
  std::string error;
  if (!shim) shim = static_cast<Shim*>(os::load_symbol(path, kShimEntryPoint, &error));
  if (!shim) PyErr_SetString(PyExc_OSError, error.c_str());
  return shim;
}

void follow_detail_in_torch() {
  if (is_attached) shim->see_operators(is_in_full());
}

const Shim* loaded_shim() { return shim; }

bool is_shim_attached() { return is_attached; }

const void* tensor_in(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  while (type && type != PyDescr_TYPE(tensor_impl_getter)) type = type->tp_base;
  if (!type) return nullptr;
  // Which word of the object points to it depends on torch's version, so the first tensor tells.
  static std::atomic<size_t> known_word{0};
  const auto* words = reinterpret_cast<const void* const*>(object);
  if (const size_t word = known_word.load(std::memory_order_relaxed)) return words[word];
  const BorrowedGil gil;
  const void* impl = gil ? impl_of(object) : nullptr;
  const auto* end = words + type->tp_basicsize / sizeof *words;
  if (const auto* found = std::find(words, end, impl); impl && found != end) {
    known_word = found - words;
  }
  return impl;
}

PyMethodDef torch_host_functions[] = {
    {"know_modules", know_modules, METH_VARARGS, nullptr},
    {"name_running_modules", name_running_modules, METH_NOARGS, nullptr},
    {"attach_torch", attach_torch, METH_VARARGS, nullptr},
    {"detach_torch", detach_torch, METH_NOARGS, nullptr},
    {"adopt_tensor", adopt_tensor, METH_VARARGS, nullptr},
    {}};

}  // namespace tapeline
