#include "python/sources.h"

#include <sys/stat.h>

#include <cstring>
#include <map>
#include <mutex>
#include <unordered_set>

#include "core/hash.h"
#include "python/codes.h"
#include "python/masking.h"
#include "python/objects.h"

namespace tapeline {
namespace {

constexpr size_t kLargestSource = 8 << 20, kMostKeptBytes = 64 << 20;

using Codes = std::unordered_set<const void*>;
using NamedCodes = std::map<const void*, std::string>;
using SharedText = std::shared_ptr<const std::string>;

struct Source {
  SharedText text;               // null where there is no such file, as for a notebook's cell
  bool is_only_version = false;  // all code with this file name is of this text
  Codes proved = {};             // else, the code that is known to be
  NamedCodes unchecked = {};     // and the rest that events point at
};

// Set once, before any source is stored.
const Vocabulary* vocabulary = nullptr;
int64_t process_start_ns = 0;

// Nothing waits for a file, the tape or the GIL while it holds this lock, so a fork can take it.
std::mutex mutex;
auto& sources = *new std::map<std::string, Source, std::less<>>;
size_t kept_bytes = 0;

// The health note's message is the file: the reader words the row, once it has every process.
void report(Tape& tape, std::string_view code, std::string_view file) {
  tape.note(NoteKind::kHealth, {1}, {code, file});
}

Source read_source(const std::string& file) {
  auto text = os::read_regular_file(file, kLargestSource);
  if (!text) return {};
  // After reading, so that a change meanwhile counts. Unlike st_mtim, no tool can set st_ctim back.
  struct stat status;
  const bool is_unchanged =
      stat(file.c_str(), &status) == 0 &&
      status.st_ctim.tv_sec * 1'000'000'000LL + status.st_ctim.tv_nsec <= process_start_ns;
  // A relative name means another file after a chdir.
  return {std::make_shared<const std::string>(std::move(*text)), is_unchanged && file[0] == '/'};
}

void add_with_nested(Codes& codes, PyObject* code) {
  codes.insert(code);
  PyObject* constants = reinterpret_cast<PyCodeObject*>(code)->co_consts;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(constants); ++index) {
    PyObject* constant = PyTuple_GET_ITEM(constants, index);
    if (PyCode_Check(constant)) add_with_nested(codes, constant);
  }
}

// compile() takes any text under any file's name. These are the keys of its last two on a thread.
thread_local constinit uint64_t compiled_file = 0, compiled_text = 0;

void on_compile(PyObject* text, PyObject* file) {
  if (!PyBytes_Check(text)) return;
  compiled_file = mix(0, utf8(file));
  compiled_text = mix(0, std::string_view(PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text)));
}

void on_exec(PyObject* code) {
  const std::string file = utf8(reinterpret_cast<PyCodeObject*>(code)->co_filename);
  const bool was_compiled = std::exchange(compiled_file, 0) == mix(0, file);
  if (file.starts_with('<')) return;
  const auto tape = stores_source() ? current_tape() : nullptr;
  {
    const std::lock_guard lock(mutex);
    const auto known = sources.find(file);
    if (known == sources.end()) {
      // Libraries are many, and seldom change.
      if (!tape || origin_of(file) != CodeOrigin::kUser || kept_bytes > kMostKeptBytes) return;
    } else if (!tape) {
      sources.erase(known);
      return;
    }
  }
  Source loaded;
  Py_BEGIN_ALLOW_THREADS;
  try {
    loaded = read_source(file);
  } catch (const std::bad_alloc&) {
  }
  Py_END_ALLOW_THREADS;
  if (!loaded.text) return;
  const bool is_of_text = !was_compiled || compiled_text == mix(0, *loaded.text);
  const bool is_stored = tape->has_source(file);

  std::unique_lock lock(mutex);
  Source& source = sources[file];
  const bool is_new_text = !source.text || *source.text != *loaded.text;
  if (is_new_text) {
    kept_bytes += source.text ? 0 : loaded.text->size();
    loaded.unchecked = std::move(source.unchecked);
    source = std::move(loaded);
  }
  source.is_only_version &= is_of_text;
  if (is_of_text && !source.is_only_version) add_with_nested(source.proved, code);
  lock.unlock();
  if (is_new_text && is_stored) report(*tape, "source_changed", file);
}

// Runs no Python code, which torch.compile or a debugger would take for the program's.
int on_audit(const char* event, PyObject* args, void*) {
  if (*event != 'e' && *event != 'c') return 0;
  try {
    const Py_ssize_t count = PyTuple_GET_SIZE(args);
    if (count == 2 && !std::strcmp(event, "compile")) {
      on_compile(PyTuple_GET_ITEM(args, 0), PyTuple_GET_ITEM(args, 1));
    } else if (count == 1 && !std::strcmp(event, "exec")) {
      if (PyObject* code = PyTuple_GET_ITEM(args, 0); PyCode_Check(code)) on_exec(code);
    }
  } catch (const std::exception&) {
    // The file's code is then unproved, and gets checked.
  }
  return 0;
}

PyObject* watch_sources(PyObject*, PyObject* args) {
  long long start_ns;
  PyObject* lists;
  if (!PyArg_ParseTuple(args, "LO!", &start_ns, &PyList_Type, &lists)) return nullptr;
  if (vocabulary) Py_RETURN_NONE;
  auto* given = new Vocabulary;
  for (size_t kind = 0; kind < given->words.size(); ++kind) {
    PyObject* words = PyList_GetItem(lists, kind);
    if (!words) return nullptr;
    for (Py_ssize_t index = 0; index < PyList_Size(words); ++index) {
      given->words[kind].insert(utf8(PyList_GET_ITEM(words, index)));
    }
  }
  vocabulary = given;
  process_start_ns = start_ns;
  os::at_fork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  // The program's own hooks may refuse this one, which leaves more code to be checked.
  if (PySys_AddAuditHook(on_audit, nullptr) < 0) PyErr_Clear();
  Py_RETURN_NONE;
}

PyObject* decoded(const std::string& text) {
  return PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass");
}

PyObject* take_unchecked_sources(PyObject*, PyObject*) {
  std::vector<std::tuple<std::string, SharedText, NamedCodes>> taken;
  {
    const std::lock_guard lock(mutex);
    for (auto& [file, source] : sources) {
      if (source.unchecked.empty()) continue;
      taken.emplace_back(file, source.text, std::exchange(source.unchecked, {}));
    }
  }
  Owned rows(PyList_New(0));
  for (const auto& [file, text, codes] : taken) {
    const Owned functions(PyDict_New());
    for (const auto& [code, function] : codes) {
      const Owned address(PyLong_FromSize_t(reinterpret_cast<size_t>(code)));
      const Owned name(decoded(function));
      if (!functions || !address || !name ||
          PyDict_SetItem(functions.get(), address.get(), name.get()) < 0) {
        return nullptr;
      }
    }
    const Owned row(Py_BuildValue("Ny#O", decoded(file), text->data(), Py_ssize_t(text->size()),
                                  functions.get()));
    if (!rows || !row || PyList_Append(rows.get(), row.get()) < 0) return nullptr;
  }
  return rows.release();
}

PyObject* is_source_missing(PyObject*, PyObject* file) {
  const std::string name = utf8(file);
  const std::lock_guard lock(mutex);
  const auto known = sources.find(name);
  return PyBool_FromLong(known != sources.end() && !known->second.text);
}

PyObject* masked_source(PyObject*, PyObject* bytes) {
  char* text;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &text, &size) < 0) return nullptr;
  if (!vocabulary) return PyErr_Format(PyExc_RuntimeError, "watch_sources() must come first");
  const std::string masked = mask_source({text, size_t(size)}, *vocabulary);
  return PyBytes_FromStringAndSize(masked.data(), masked.size());
}

}  // namespace

void store_source(Lane& lane, std::string_view file, std::string_view function,
                  const PyCodeObject* code) {
  const bool is_stored = lane.tape().has_source(file);
  std::unique_lock lock(mutex);
  auto known = sources.find(file);
  // An earlier recording can have left a text that proved wrong, or none.
  const auto is_outdated = [&](const Source& source) {
    return !is_stored && !source.is_only_version && source.proved.empty() &&
           source.unchecked.empty();
  };
  if (known == sources.end() || is_outdated(known->second)) {
    lock.unlock();
    Source found = read_source(std::string(file));
    lock.lock();
    known = sources.try_emplace(std::string(file)).first;
    if (!known->second.text) {
      known->second = std::move(found);
    } else if (is_outdated(known->second)) {
      known->second.text = found.text;
    }
  }
  Source& source = known->second;
  const SharedText text = source.text;
  // TorchScript compiles from the file itself, when the program asks.
  const bool is_proved =
      source.is_only_version || (code ? source.proved.contains(code) : !source.proved.empty());
  if (text && !is_proved) source.unchecked[code] = function;
  lock.unlock();
  if (!text) {
    if (!file.starts_with('<')) report(lane.tape(), "source_unreadable", file);
  } else if (!is_proved) {
    report(lane.tape(), "source_unchecked", file);
  } else if (!is_stored) {
    lane.note(NoteKind::kSource, {}, {file, mask_source(*text, *vocabulary)});
  }
}

PyMethodDef source_functions[] = {
    {"watch_sources", watch_sources, METH_VARARGS, nullptr},
    {"take_unchecked_sources", take_unchecked_sources, METH_NOARGS, nullptr},
    {"is_source_missing", is_source_missing, METH_O, nullptr},
    {"mask_source", masked_source, METH_O, nullptr},
    {}};

}  // namespace tapeline
