#include "python/watcher.h"

#include <condition_variable>

#include "core/hash.h"
#include "python/objects.h"

namespace tapeline {
namespace {

// Outlives the thread, which is ended around each fork.
struct Watched {
  std::vector<std::string> paths;
  PyObject* on_change;
  uint64_t handled = state();

  uint64_t state() const {
    uint64_t key = is_recording();
    for (const std::string& path : paths) key = mix(key, os::version_of(path));
    return key;
  }
};

thread_local constinit bool is_watcher = false;

class Watcher {
 public:
  explicit Watcher(std::shared_ptr<Watched> watched) : watched_(std::move(watched)) {
    thread_.start([](void* self) -> void* { return static_cast<Watcher*>(self)->run(), nullptr; },
                  this);
  }

  ~Watcher() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    // The thread may be waiting for the GIL.
    PyThreadState* thread = PyEval_SaveThread();
    thread_.join();
    PyEval_RestoreThread(thread);
  }

 private:
  bool sleep() {
    std::unique_lock lock(mutex_);
    return !wake_.wait_for(lock, std::chrono::milliseconds(100), [&] { return stopping_; });
  }

  void run() {
    is_watcher = true;
    while (sleep()) {
      const uint64_t state = watched_->state();
      if (state == watched_->handled) continue;
      const PyGILState_STATE gil = PyGILState_Ensure();
      if (Owned(PyObject_CallNoArgs(watched_->on_change)).get() != Py_False) {
        watched_->handled = state;
      }
      PyErr_Clear();
      PyGILState_Release(gil);
    }
  }

  const std::shared_ptr<Watched> watched_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  os::QuietThread thread_;
};

auto& watched = *new std::shared_ptr<Watched>;
Watcher* watcher = nullptr;

PyObject* hold_watching(PyObject*, PyObject* held) {
  if (held != Py_True) {
    if (!watcher && watched) watcher = new Watcher(watched);
  } else if (!is_watcher) {  // a finalizer of the program's can run on any thread, and fork there
    delete std::exchange(watcher, nullptr);
  }
  Py_RETURN_NONE;
}

PyObject* watch(PyObject*, PyObject* args) {
  static std::once_flag fork_handler;
  // A fork that bypasses Python's hooks leaves the child an object with no thread behind it.
  std::call_once(fork_handler, os::at_fork, nullptr, nullptr, [] { watcher = nullptr; });
  PyObject *list, *on_change;
  if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &list, &on_change)) return nullptr;
  std::vector<std::string> paths;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(list); ++index) {
    const char* path = PyBytes_AsString(PyList_GET_ITEM(list, index));
    if (!path) return nullptr;
    paths.emplace_back(path);
  }
  Py_DECREF(hold_watching(nullptr, Py_True));
  watched = std::make_shared<Watched>(Watched{std::move(paths), Py_NewRef(on_change)});
  return hold_watching(nullptr, Py_False);
}

}  // namespace

PyMethodDef watcher_functions[] = {
    {"watch", watch, METH_VARARGS, nullptr}, {"hold_watching", hold_watching, METH_O, nullptr}, {}};

}  // namespace tapeline
