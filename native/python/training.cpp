#include "python/training.h"

#include "python/lifetimes.h"
#include "python/module_tree.h"
#include "python/objects.h"

namespace tapeline {
namespace {

// Another thread can move a dict's entries at any time, so they are never read without the GIL.
// What is read instead is a version, which differs once `training` may.
#if PY_VERSION_HEX >= 0x030c0000

std::atomic<uint64_t> changes{1};

int on_change(PyDict_WatchEvent, PyObject*, PyObject* key, PyObject*) {
  // With no name, the whole dict is cleared, replaced or freed.
  if (!key || !PyUnicode_Check(key) || ascii_of(key) == "training") ++changes;
  return 0;
}

bool keep_version(PyObject* module) {
  static const int watcher = PyDict_AddWatcher(on_change);
  const Owned attributes(watcher < 0 ? nullptr : PyObject_GenericGetDict(module, nullptr));
  return attributes && PyDict_Watch(watcher, attributes.get()) == 0;
}

uint64_t version_of(PyObject*) { return changes.load(std::memory_order_relaxed); }

#else

bool keep_version(PyObject*) { return true; }

// A module that was asked for its __dict__ keeps it just before its header.
uint64_t version_of(PyObject* module) {
  if (!PyType_HasFeature(Py_TYPE(module), Py_TPFLAGS_MANAGED_DICT)) return 0;
  const PyDictObject* attributes = reinterpret_cast<PyDictObject**>(module)[-3];
  return attributes ? attributes->ma_version_tag : 0;
}

#endif

struct Known {
  uint64_t module, version;
  bool is_training;
};

// A loop may call several modules in turn: a model, its teacher, a loss.
thread_local constinit Known known_modules[64]{};

}  // namespace

std::optional<bool> is_training(PyObject* module) {
  Known& known = known_modules[neighbourhood_of(module) % std::size(known_modules)];
  if (known.module == identity(module) && known.version && known.version == version_of(module)) {
    return known.is_training;
  }
  const BorrowedGil gil;
  if (!gil) return std::nullopt;
  PyObject* const model = unwrapped(module);
  const bool training = training_of(model);
  if (model == module && !is_scripted(module) && keep_version(module)) {
    known = {identity(module), version_of(module), training};
  }
  return training;
}

}  // namespace tapeline
