#include "python/codes.h"

#include "python/lifetimes.h"
#include "python/objects.h"
#include "python/sources.h"

namespace tapeline {
namespace {

constexpr size_t kCodeHeadBytes = offsetof(PyCodeObject, co_code_adaptive);

// Replaced, never freed or locked: threads read it without the GIL, and across forks.
std::atomic<const CodeSettings*> settings{new CodeSettings};

// Inductor's cache can be anywhere, and can move while the program runs. Its files are named by a
// hash, in a folder that has that hash's first two letters: ".../ab/cab<49 more>.py".
bool is_from_inductor(std::string_view file) {
  constexpr size_t kTailLength = sizeof "/ab/c.py" - 1 + 51;
  if (file.size() < kTailLength || !file.ends_with(".py")) return false;
  const std::string_view tail = file.substr(file.size() - kTailLength);
  const std::string_view hash = tail.substr(5, 51);
  return tail[0] == '/' && tail.substr(3, 2) == "/c" && hash.starts_with(tail.substr(1, 2)) &&
         hash.find_first_not_of("abcdefghijklmnopqrstuvwxyz234567") == hash.npos;
}

// A dead code object still looks like one, and its names' memory soon holds the program's text.
std::atomic<uint64_t> code_deaths, latest_death[kNeighbourhoods];
uint64_t deaths_before_reading;  // the sampler's alone

void count_death(const void* code) {
  latest_death[neighbourhood_of(code)] = ++code_deaths;
  ++deaths_near(code);
}

bool may_have_died(const PyCodeObject* code, ReadMemory read) {
  if (read == read_live_memory) return false;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return latest_death[neighbourhood_of(code)] > deaths_before_reading;
}

#if PY_VERSION_HEX >= 0x030c0000
int on_code_event(PyCodeEvent event, PyCodeObject* code) {
  if (event == PY_CODE_EVENT_DESTROY) count_death(code);
  return 0;
}
#else
destructor destroy_code;
void on_code_death(PyObject* code) {
  count_death(code);
  destroy_code(code);
}
#endif

}  // namespace

bool read_live_memory(void* into, const void* from, size_t bytes) {
  std::memcpy(into, from, bytes);
  return true;
}

void begin_reading_frames() { deaths_before_reading = code_deaths; }

bool copy_code(PyCodeObject& copy, const PyCodeObject* code, ReadMemory read) {
  auto* object = reinterpret_cast<PyObject*>(&copy);
  return read(&copy, code, kCodeHeadBytes) && Py_TYPE(object) == &PyCode_Type && Py_REFCNT(object);
}

std::optional<std::string> copy_text(const PyObject* text, ReadMemory read) {
  PyASCIIObject head;
  if (!read(&head, text, sizeof head) || head.ob_base.ob_type != &PyUnicode_Type) {
    return read == read_live_memory ? std::optional(utf8(const_cast<PyObject*>(text)))
                                    : std::nullopt;
  }
  if (!head.state.compact || head.length < 0) return std::nullopt;
  const size_t length = std::min<size_t>(head.length, kLongestText);
  const size_t offset = head.state.ascii ? sizeof head : sizeof(PyCompactUnicodeObject);
  std::vector<Py_UCS4> data(length + 1);
  const size_t width = std::min<size_t>(head.state.kind, sizeof(Py_UCS4));
  if (!read(data.data(), reinterpret_cast<const char*>(text) + offset, length * width)) return {};
  return utf8(width, data.data(), length);
}

std::optional<std::string> copy_bytes(const PyObject* object, ReadMemory read) {
  constexpr ptrdiff_t kLargest = 16 << 20;
  PyVarObject head;
  if (!read(&head, object, sizeof head) || head.ob_base.ob_type != &PyBytes_Type ||
      head.ob_size < 0 || head.ob_size > kLargest) {
    return std::nullopt;
  }
  std::string bytes(head.ob_size, '\0');
  const char* first = reinterpret_cast<const char*>(object) + offsetof(PyBytesObject, ob_sval);
  return read(bytes.data(), first, bytes.size()) ? std::optional(std::move(bytes)) : std::nullopt;
}

void configure_codes(CodeSettings next) {
  const CodeSettings& current = *settings;
  if (next.prefixes != current.prefixes || next.store_source != current.store_source) {
    settings = new CodeSettings(std::move(next));
  }
}

void watch_code_deaths() {
  static bool watching = false;
  if (std::exchange(watching, true)) return;
#if PY_VERSION_HEX >= 0x030c0000
  if (PyCode_AddWatcher(on_code_event) < 0) PyErr_Clear();
#else
  // 3.11 has no watchers, and a weak reference could be made only with the GIL.
  destroy_code = std::exchange(PyCode_Type.tp_dealloc, on_code_death);
#endif
}

size_t start_of_package(std::string_view file) {
  size_t start = 0;
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    if (const size_t at = file.rfind(folder); at != file.npos) start = at + folder.size();
  }
  return start;
}

CodeOrigin origin_of(std::string_view file) {
  if (is_from_inductor(file)) return CodeOrigin::kRuntime;
  size_t longest = start_of_package(file);
  CodeOrigin origin = longest ? CodeOrigin::kLibrary : CodeOrigin::kUser;
  for (const auto& [prefix, prefix_origin] : settings.load()->prefixes) {
    if (prefix.size() > longest && file.starts_with(prefix)) {
      longest = prefix.size();
      origin = prefix_origin;
    }
  }
  return origin;
}

bool stores_source() { return settings.load()->store_source; }

Code define_code(Lane& lane, std::string_view file, std::string_view function, int first_line,
                 bool in_model, const PyCodeObject* code) {
  // Text that exec() is running is its caller's, and the reader sees who that is. A function that
  // the text defined can be called by anyone.
  const bool is_exec = file == "<string>" && function == "<module>";
  const CodeOrigin origin = is_exec ? CodeOrigin::kUser : origin_of(file);
  const bool is_wanted =
      origin == CodeOrigin::kUser || (origin == CodeOrigin::kLibrary && in_model);
  const uint64_t source_key = key_of(Key::kSource, file, identity(code));
  if (is_wanted && stores_source() && !lane.find(source_key)) {
    lane.remember(source_key, 1);
    store_source(lane, file, function, code);
  }
  const uint64_t key = key_of(Key::kCodeContent, file, function, uint64_t(first_line));
  if (const Id id = lane.find(key)) return {id, origin};
  return {lane.define(key, NoteKind::kCode, {first_line, static_cast<int64_t>(origin)},
                      {file, function}),
          origin};
}

std::optional<Code> define_code(Lane& lane, const PyCodeObject* code, bool in_model,
                                ReadMemory read) {
  const uint64_t key = key_of(Key::kCodeAddress, identity(code), uint64_t{in_model});
  const uint64_t origin_key = key_of(Key::kOrigin, key);
  const Id id = lane.find(key), origin = lane.find(origin_key);
  if (id && origin) return Code{id, static_cast<CodeOrigin>(origin - 1)};

  PyCodeObject copy;
  if (!copy_code(copy, code, read)) return std::nullopt;
  const auto file = copy_text(copy.co_filename, read), name = copy_text(copy.co_qualname, read);
  if (!file || !name || may_have_died(code, read)) return std::nullopt;
  const Code defined = define_code(lane, *file, *name, copy.co_firstlineno, in_model, code);
  if (defined.id) {
    lane.remember(key, defined.id);
    lane.remember(origin_key, static_cast<Id>(defined.origin) + 1);
  }
  return defined;
}

std::optional<int> line_of(Lane& lane, const PyCodeObject* code, const void* instruction,
                           ReadMemory read) {
  const uint64_t key = key_of(Key::kLine, identity(code), instruction);
  if (const Id known = lane.find(key)) return known - 1;

  constexpr ptrdiff_t kUnitBytes = 2;
  PyCodeObject copy;
  if (!copy_code(copy, code, read)) return std::nullopt;
  const ptrdiff_t offset =
      static_cast<const char*>(instruction) - reinterpret_cast<const char*>(code) - kCodeHeadBytes;
  if (offset < -kUnitBytes || offset >= copy.ob_base.ob_size * kUnitBytes) return std::nullopt;

  int line = 0;
  if (offset >= copy._co_firsttraceable * kUnitBytes) {
    const auto bytes = copy_bytes(copy.co_linetable, read);
    if (!bytes || may_have_died(code, read)) return std::nullopt;
    std::vector<uint64_t> table((sizeof(PyBytesObject) + bytes->size()) / 8 + 4);
    auto* object = reinterpret_cast<PyBytesObject*>(table.data());
    object->ob_base.ob_base.ob_type = &PyBytes_Type;
    object->ob_base.ob_size = bytes->size();
    bytes->copy(reinterpret_cast<char*>(object) + offsetof(PyBytesObject, ob_sval), bytes->size());
    copy.co_linetable = reinterpret_cast<PyObject*>(table.data());
    cpython::drop_line_caches(copy);
    line = PyCode_Addr2Line(&copy, offset);
    if (line <= 0) line = copy.co_firstlineno;
  }
  lane.remember(key, line + 1);
  return line;
}

Id define_frame(Lane& lane, Id caller, Id code, int line, Id module) {
  const uint64_t key =
      key_of(Key::kFrame, uint64_t{caller} << 32 | code, uint64_t(line) << 32 | module);
  const Id id = lane.find(key);
  return id ? id : lane.define(key, NoteKind::kFrame, {caller, code, line, module});
}

}  // namespace tapeline
