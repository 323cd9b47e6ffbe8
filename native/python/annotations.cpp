#include "python/annotations.h"

#include <algorithm>
#include <vector>

#include "core/recorder.h"
#include "core/stopwatch.h"
#include "gpu/ranges.h"
#include "python/awaits.h"
#include "python/devices.h"
#include "python/lifetimes.h"
#include "python/objects.h"
#include "python/stacks.h"

namespace tapeline {
namespace {

// Written in Python, and set by set_annotation_helpers.
PyObject *encode_args, *decorate, *on_unmatched_pop, *on_bad_counter;
PyObject* forward_to;  // set by forward_spans

bool records_here() { return is_recording() && in_first_interpreter(); }

// Call this before current_lane(): it runs Python code, which may itself record or stop.
bool args_json(PyObject* args, std::string& json) {
  if (!args) return true;
  const Owned text(PyObject_CallOneArg(encode_args, args));
  if (text) json = utf8(text.get());
  return text != nullptr;
}

Id label_of(Lane& lane, LabelKind kind, PyObject* name, const std::string& args) {
  // The base type's hash, which a string keeps once it is known and a subclass cannot override.
  const auto name_hash = static_cast<uint64_t>(PyUnicode_Type.tp_hash(name));
  uint64_t key = key_of(Key::kAnnotation, static_cast<uint64_t>(kind), name_hash);
  if (!args.empty()) key = mix(key, args);
  const Id id = lane.find(key);
  return id ? id : lane.define_label(key, kind, utf8(name), {}, {}, args);
}

struct Entry {
  SpanHandle handle;
  const void* owner;
  const PyThreadState* thread;
  PyObject* forwarded;  // an entered context manager, or null
  uint64_t nvtx_range;
  Tick timed_start;  // 0 unless a device may be timing it
};

// A failure here must not reach the program.
PyObject* or_cleared(PyObject* result) {
  if (!result) PyErr_Clear();
  return result;
}

// The program's own NVTX ranges and marks have reached NVTX already.
// A lasting span is one of tapeline's that is recorded also while only times are.
enum class Source : uint8_t { kTapeline, kNvtx, kLasting };

bool goes_to_nvtx(Source source) {
  return gpu::ranges::is_on.load(std::memory_order_relaxed) && source != Source::kNvtx;
}

bool open_span(LabelKind kind, PyObject* name, PyObject* args, Source source, Entry& entry) {
  entry = {{}, nullptr, PyThreadState_Get(), nullptr, 0, 0};
  if (goes_to_nvtx(source)) [[unlikely]] {
    // A span in a generator or coroutine stays open while other code runs.
    entry.nvtx_range = gpu::ranges::begin(utf8(name), !owner_of_range(cpython::current_frame()));
  }
  if (!records_here() || !(is_in_full() || source == Source::kLasting)) return true;
  const Stopwatch watch(RecorderTask::kBeginSpan);
  std::string json;
  if (!args_json(args, json)) return false;
  Lane* lane = current_lane();
  if (!lane) return true;
  const Id label = contained(*lane, [&] {
    const Event event = kind == LabelKind::kOperator ? Event::kOperator : Event::kRange;
    const Placement placement = place(*lane, cpython::current_frame(), event);
    const Id id = label_of(*lane, kind, name, json);
    entry.handle = handle_of(*lane, lane->begin(id, placement));
    entry.owner = placement.owner;
    follow_owner(*lane, entry.handle.span);
    return id;
  });
  if (times_spans && entry.handle.span && is_in_full()) [[unlikely]] {
    entry.timed_start = entry.handle.span->start;
    begin_timing_span(kind, name, entry.timed_start);
  }
  if (forward_to) [[unlikely]] {
    const Owned manager(or_cleared(PyObject_CallFunction(forward_to, "I", label)));
    if (manager && Owned(or_cleared(PyObject_CallMethod(manager.get(), "__enter__", nullptr)))) {
      entry.forwarded = Py_NewRef(manager.get());
    }
  }
  return true;
}

void close_span(const Entry entry) {
  if (const Owned manager{entry.forwarded}) [[unlikely]] {
    Py_XDECREF(or_cleared(
        PyObject_CallMethod(manager.get(), "__exit__", "OOO", Py_None, Py_None, Py_None)));
  }
  if (entry.timed_start) end_timing_span(entry.timed_start);
  if (entry.handle.span) {
    const Stopwatch watch(RecorderTask::kEndSpan);
    end_span(entry.handle);
  }
  if (entry.nvtx_range) gpu::ranges::end(entry.nvtx_range);
}

PyObject* add_point(LabelKind kind, PyObject* name, PyObject* args, double value) {
  std::string json;
  if (!records_here()) Py_RETURN_NONE;
  if (!args_json(args, json)) return nullptr;
  if (Lane* lane = current_lane()) {
    contained(*lane, [&] {
      // No reader asks where a count was taken, but a thread gets its name as an event is placed.
      const bool is_placed = kind != LabelKind::kStepCount || !lane->thread_is_named;
      const Id stack = is_placed ? place(*lane, cpython::current_frame(), Event::kPoint).stack : 0;
      lane->point(label_of(*lane, kind, name, json), stack, value);
    });
  }
  Py_RETURN_NONE;
}

// A call of the form function(name, **args).
struct NamedCall {
  PyObject* name = nullptr;
  Owned args;

  bool parse(const char* function, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
    if (count == 1) name = values[0];
    for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
      PyObject* keyword = PyTuple_GET_ITEM(keywords, index);
      if (!name && PyUnicode_CompareWithASCIIString(keyword, "name") == 0) {
        name = values[count + index];
        continue;
      }
      if (!args) args.reset(PyDict_New());
      if (!args || PyDict_SetItem(args.get(), keyword, values[count + index]) < 0) return false;
    }
    if (count <= 1 && name && PyUnicode_Check(name)) return true;
    PyErr_Format(PyExc_TypeError,
                 "%s() takes a name, as a string, and then keywords: %s(\"load\", batch=3)",
                 function, function);
    return false;
  }
};

// Tasks on one thread interleave, so the entry to close is the newest of the same task and thread.
Entry take_entry(std::vector<Entry>& entries) {
  const void* owner = owner_of_range(cpython::current_frame());
  auto found = std::find_if(entries.rbegin(), entries.rend(), [&](const Entry& entry) {
    return entry.owner == owner && entry.thread == PyThreadState_Get();
  });
  if (found == entries.rend()) found = entries.rbegin();
  const Entry entry = *found;
  entries.erase(std::next(found).base());
  return entry;
}

struct Span {
  PyObject_HEAD;
  PyObject* name;
  PyObject* args;
  LabelKind kind;
  Source source;
  int open;                      // how many `with` blocks are in it
  Entry first;                   // the only one, usually
  std::vector<Entry>* overflow;  // all of them, from the second until none is left
};

PyObject* span_enter(PyObject* self, PyObject*) {
  auto& span = *reinterpret_cast<Span*>(self);
  Entry entry;
  if (!open_span(span.kind, span.name, span.args, span.source, entry)) return nullptr;
  if (span.open++ == 0) {
    span.first = entry;
  } else {
    if (!span.overflow) span.overflow = new std::vector<Entry>{span.first};
    span.overflow->push_back(entry);
  }
  return Py_NewRef(self);
}

PyObject* span_exit(PyObject* self, PyObject* const*, Py_ssize_t) {
  auto& span = *reinterpret_cast<Span*>(self);
  if (span.open == 0) Py_RETURN_NONE;
  const Entry entry = span.overflow ? take_entry(*span.overflow) : span.first;
  if (--span.open == 0) delete std::exchange(span.overflow, nullptr);
  close_span(entry);
  Py_RETURN_NONE;
}

PyObject* span_call(PyObject* self, PyObject* args, PyObject*) {
  const auto& span = *reinterpret_cast<Span*>(self);
  PyObject* function;
  if (!PyArg_ParseTuple(args, "O:span", &function)) return nullptr;
  return PyObject_CallFunctionObjArgs(decorate, function, span.name, span.args, nullptr);
}

void span_dealloc(PyObject* self) {
  auto& span = *reinterpret_cast<Span*>(self);
  Py_DECREF(span.name);
  Py_XDECREF(span.args);
  delete span.overflow;
  PyObject_Free(self);
}

template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef span_methods[] = {{"__enter__", span_enter, METH_NOARGS, nullptr},
                              {"__exit__", as_method(span_exit), METH_FASTCALL, nullptr},
                              {}};

PyTypeObject span_type = [] {
  PyTypeObject type{PyVarObject_HEAD_INIT(nullptr, 0)};
  type.tp_name = "tapeline.Span";
  type.tp_basicsize = sizeof(Span);
  type.tp_dealloc = span_dealloc;
  type.tp_call = span_call;
  type.tp_methods = span_methods;
  return type;
}();

template <LabelKind kKind, Source kSource = Source::kTapeline>
PyObject* new_span(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  NamedCall call;
  Span* span =
      call.parse("span", values, count, keywords) ? PyObject_New(Span, &span_type) : nullptr;
  if (!span) return nullptr;
  span->name = Py_NewRef(call.name);
  span->args = call.args.release();
  span->kind = kKind;
  span->source = kSource;
  span->open = 0;
  span->overflow = nullptr;
  return reinterpret_cast<PyObject*>(span);
}

// Kept while recording is off too, so that a pop after a start still finds its push.
thread_local std::vector<Entry> pushed;

PyObject* push(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  NamedCall call;
  Entry entry;
  if (!call.parse("push", values, count, keywords) ||
      !open_span(LabelKind::kUser, call.name, call.args.get(), Source::kTapeline, entry)) {
    return nullptr;
  }
  if (!entry.handle.span) entry.owner = owner_of_range(cpython::current_frame());
  pushed.push_back(entry);
  Py_RETURN_NONE;
}

PyObject* pop(PyObject*, PyObject*) {
  if (pushed.empty())
    return records_here() ? PyObject_CallNoArgs(on_unmatched_pop) : Py_NewRef(Py_None);
  close_span(take_entry(pushed));
  Py_RETURN_NONE;
}

template <Source kSource>
PyObject* mark(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  NamedCall call;
  if (!call.parse("mark", values, count, keywords)) return nullptr;
  if (goes_to_nvtx(kSource)) gpu::ranges::mark(utf8(call.name));
  return add_point(LabelKind::kMark, call.name, call.args.get(), 0);
}

PyObject* counter(PyObject*, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"name", "value", nullptr};
  PyObject *name, *value;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "UO:counter", const_cast<char**>(names), &name,
                                   &value)) {
    return nullptr;
  }
  if (!records_here()) Py_RETURN_NONE;
  // Reading a tensor that requires grad as a float makes torch print a warning.
  const bool has_item =
      !PyFloat_Check(value) && !PyLong_Check(value) && PyObject_HasAttrString(value, "item");
  const Owned item(has_item ? PyObject_CallMethod(value, "item", nullptr) : Py_NewRef(value));
  const double number = item ? PyFloat_AsDouble(item.get()) : 0;
  if (!PyErr_Occurred()) return add_point(LabelKind::kCounter, name, nullptr, number);
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  return PyObject_CallOneArg(on_bad_counter, name);
}

PyObject* step(PyObject*, PyObject* items) {
  static PyObject* const name = PyUnicode_FromString("step");
  const double number = PyFloat_AsDouble(items);
  return PyErr_Occurred() ? nullptr : add_point(LabelKind::kStep, name, nullptr, number);
}

PyObject* batch(PyObject*, PyObject* args) {
  const char *name, *shapes, *dtypes;
  double items;
  if (!PyArg_ParseTuple(args, "sssd", &name, &shapes, &dtypes, &items)) return nullptr;
  if (Lane* lane = records_here() && is_in_full() ? current_lane() : nullptr) {
    contained(*lane, [&] {
      using Text = std::string_view;
      const uint64_t key = key_of(Key::kBatch, Text(name), Text(shapes), Text(dtypes));
      const Id stack = place(*lane, cpython::current_frame(), Event::kPoint).stack;
      const Id known = lane->find(key);
      lane->point(known ? known : lane->define_label(key, LabelKind::kBatch, name, shapes, dtypes),
                  stack, items);
    });
  }
  Py_RETURN_NONE;
}

PyObject* count_steps(PyObject*, PyObject* args) {
  PyObject* name;
  double finished;
  if (!PyArg_ParseTuple(args, "Ud", &name, &finished)) return nullptr;
  return add_point(LabelKind::kStepCount, name, nullptr, finished);
}

PyObject* recording_is_on(PyObject*, PyObject*) { return PyBool_FromLong(records_here()); }

PyObject* set_annotation_helpers(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OOOO", &encode_args, &decorate, &on_unmatched_pop,
                        &on_bad_counter)) {
    return nullptr;
  }
  Py_INCREF(args);  // keeps them all alive
  Py_RETURN_NONE;
}

PyObject* forward_spans(PyObject*, PyObject* to) {
  Py_XSETREF(forward_to, to == Py_None ? nullptr : Py_NewRef(to));
  Py_RETURN_NONE;
}

constexpr int kNamed = METH_FASTCALL | METH_KEYWORDS;

PyMethodDef functions[] = {
    {"span", as_method(new_span<LabelKind::kUser>), kNamed,
     "span(name, **args)\n--\n\nTime a `with` block, or each call of a decorated function."},
    {"compile_span", as_method(new_span<LabelKind::kCompile, Source::kLasting>), kNamed, nullptr},
    {"operator_span", as_method(new_span<LabelKind::kOperator>), kNamed, nullptr},
    {"internal_span", as_method(new_span<LabelKind::kOther>), kNamed, nullptr},
    {"lasting_span", as_method(new_span<LabelKind::kOther, Source::kLasting>), kNamed, nullptr},
    {"nvtx_span", as_method(new_span<LabelKind::kUser, Source::kNvtx>), kNamed, nullptr},
    {"nvtx_mark", as_method(mark<Source::kNvtx>), kNamed, nullptr},
    {"push", as_method(push), kNamed,
     "push(name, **args)\n--\n\nOpen a span that the matching pop() on this thread closes."},
    {"pop", pop, METH_NOARGS, "pop()\n--\n\nClose the span that the latest push() opened."},
    {"mark", as_method(mark<Source::kTapeline>), kNamed,
     "mark(name, **args)\n--\n\nRecord a moment."},
    {"counter", as_method(counter), METH_VARARGS | METH_KEYWORDS,
     "counter(name, value)\n--\n\nRecord a number."},
    {"step", step, METH_O, nullptr},
    {"batch", batch, METH_VARARGS, nullptr},
    {"count_steps", count_steps, METH_VARARGS, nullptr},
    {"is_recording", recording_is_on, METH_NOARGS,
     "is_recording()\n--\n\nWhether this process is being recorded."},
    {"forward_spans", forward_spans, METH_O, nullptr},
    {"set_annotation_helpers", set_annotation_helpers, METH_VARARGS, nullptr},
    {}};

}  // namespace

bool add_annotations(PyObject* module) {
  return PyType_Ready(&span_type) == 0 && PyModule_AddFunctions(module, functions) == 0 &&
         PyModule_AddFunctions(module, device_functions) == 0;
}

void add_count(PyObject* name, double value) {
  Py_XDECREF(add_point(LabelKind::kStepCount, name, nullptr, value));
}

bool is_span(PyObject* object) { return Py_IS_TYPE(object, &span_type); }

}  // namespace tapeline
