#include "python/watcher.h"

#include <atomic>
#include <condition_variable>

#include "core/hash.h"
#include "python/forks.h"
#include "python/objects.h"

namespace tapeline {
namespace {

// Outlives the thread, which is ended around each fork.
struct Watched {
  std::vector<std::string> paths;
  PyObject* on_change;
  uint64_t handled = state();

  uint64_t state() const {
    const auto tape = current_tape();
    uint64_t key = mix(is_recording(), tape ? tape->changes_of_stall() : 0);
    for (const std::string& path : paths) key = mix(key, os::version_of(path));
    return key;
  }

  std::vector<std::string> contents() const {
    std::vector<std::string> texts;
    os::with_descriptors([&] {
      texts.clear();
      for (const std::string& path : paths) {
        const os::File file(path, os::File::Mode::kRead);
        if (file.error() == EMFILE) return EMFILE;
        char text[16];
        texts.emplace_back(text, file.read(text, sizeof text));
      }
      return 0;
    });
    return texts;
  }
};

struct Look {
  uint64_t state;
  std::vector<std::string> contents;  // only if there is news
};

// With the GIL. Whether the change has been dealt with.
bool tell(const Watched& watched, const Look& look) {
  const Owned texts(PyList_New(0));
  for (const std::string& text : look.contents) {
    const Owned bytes(PyBytes_FromStringAndSize(text.data(), text.size()));
    if (!texts || !bytes || PyList_Append(texts.get(), bytes.get()) < 0) return false;
  }
  return Owned(PyObject_CallFunctionObjArgs(watched.on_change, texts.get(), nullptr)).get() !=
         Py_False;
}

thread_local constinit bool is_watcher = false;
std::atomic<int64_t> alarm_ns{0};  // from when on there is news, with no change. 0 for never

class Watcher {
 public:
  explicit Watcher(std::shared_ptr<Watched> watched) {
    shared_->watched = std::move(watched);
    const auto run_and_forget = [](void* argument) -> void* {
      const std::unique_ptr<std::shared_ptr<Shared>> shared(
          static_cast<std::shared_ptr<Shared>*>(argument));
      return run(**shared), nullptr;
    };
    auto* argument = new std::shared_ptr(shared_);
    if (!thread_.start(run_and_forget, argument)) delete argument;
  }

  ~Watcher() {
    std::unique_lock lock(shared_->mutex);
    shared_->stopping = true;
    shared_->changed.notify_all();
    // A look at a remote file can take any time. The thread then ends by itself, without Python.
    // But on a busy machine a local look can wait for a core, and a fork would find the thread.
    const std::chrono::milliseconds patience(kForkWarnsOfThreads ? 100 : 5);
    if (!shared_->changed.wait_for(lock, patience, [&] { return !shared_->is_looking; })) {
      return;
    }
    lock.unlock();
    // The thread may be waiting for the GIL.
    PyThreadState* thread = PyEval_SaveThread();
    thread_.join();
    PyEval_RestoreThread(thread);
  }

 private:
  struct Shared {
    std::shared_ptr<Watched> watched;
    std::mutex mutex;
    std::condition_variable changed;
    bool stopping = false, is_looking = false;
  };

  // Nothing when it is time to stop.
  static std::optional<Look> next_look(Shared& shared) {
    std::unique_lock lock(shared.mutex);
    const auto is_stopping = [&] { return shared.stopping; };
    if (shared.changed.wait_for(lock, std::chrono::milliseconds(100), is_stopping)) return {};
    const uint64_t handled = shared.watched->handled;
    shared.is_looking = true;
    lock.unlock();
    Look look{shared.watched->state(), {}};
    const int64_t due_ns = alarm_ns;
    const bool is_due = due_ns && os::monotonic_ns() >= due_ns;
    if (look.state != handled || is_due) look.contents = shared.watched->contents();
    lock.lock();
    shared.is_looking = false;
    shared.changed.notify_all();
    return is_stopping() ? std::nullopt : std::optional(std::move(look));
  }

  static void run(Shared& shared) {
    is_watcher = true;
    Watched& watched = *shared.watched;
    while (const std::optional<Look> look = next_look(shared)) {
      os::QuietThread::accept_faults();
      if (look->contents.size() != watched.paths.size()) continue;
      const PyGILState_STATE gil = PyGILState_Ensure();
      if (tell(watched, *look)) watched.handled = look->state;
      PyErr_Clear();
      PyGILState_Release(gil);
    }
  }

  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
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

PyObject* set_alarm(PyObject*, PyObject* time) {
  const int64_t time_ns = PyLong_AsLongLong(time);
  if (PyErr_Occurred()) return nullptr;
  alarm_ns = time_ns;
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

PyMethodDef watcher_functions[] = {{"watch", watch, METH_VARARGS, nullptr},
                                   {"hold_watching", hold_watching, METH_O, nullptr},
                                   {"set_alarm", set_alarm, METH_O, nullptr},
                                   {}};

}  // namespace tapeline
