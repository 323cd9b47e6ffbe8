#include "python/lines.h"

#include <deque>
#include <unordered_map>

#include "core/recorder.h"
#include "python/codes.h"
#include "python/hooks.h"
#include "python/lifetimes.h"
#include "python/objects.h"

namespace tapeline {
namespace {

struct Line {
  LineCountRecord* record = nullptr;
  int running = 0;  // in how many frames, so that recursion counts its time once
  Tick since = 0;
};

struct Function {
  bool counted = false;
  Id id = 0;
  int first_line = 0;
  std::deque<Line> lines;  // a deque, because frames point into it while it grows
};

// What LineProfile collects. A record's `code` indexes `codes`.
struct InMemory {
  std::deque<LineCountRecord> records;
  std::vector<Owned> codes;
};

// The counters of one thread. The GIL guards everything here.
class ThreadCounters {
 public:
  explicit ThreadCounters(InMemory* memory) : memory_(memory) {}

  void enter(PyFrameObject* frame) {
    Function& function = function_of(cpython::code_of(frame));
    if (function.counted) {
      frames_.push_back({frame, &function, nullptr});
    } else {
      cpython::mute_line_events(frame);
    }
  }

  void run_line(PyFrameObject* frame) {
    // No call event comes for a frame that was running when tracing began.
    if (!is_innermost(frame)) enter(frame);
    if (!is_innermost(frame)) return;
    const Tick tick = now();
    Running& running = frames_.back();
    finish_line(running, tick);
    Line* line = line_at(*running.function, PyFrame_GetLineNumber(frame));
    if (!line) return;
    ++line->record->hits;
    if (line->running++ == 0) line->since = tick;
    running.line = line;
  }

  void leave(PyFrameObject* frame) {
    if (!is_innermost(frame)) return;
    finish_line(frames_.back(), now());
    frames_.pop_back();
  }

  void leave_all() {
    while (!frames_.empty()) leave(frames_.back().frame);
  }

 private:
  struct Running {
    PyFrameObject* frame;
    Function* function;
    Line* line;
  };

  bool is_innermost(PyFrameObject* frame) const {
    return !frames_.empty() && frames_.back().frame == frame;
  }

  static void finish_line(Running& running, Tick tick) {
    Line* line = std::exchange(running.line, nullptr);
    if (line && --line->running == 0 && tick > line->since)
      line->record->ticks += tick - line->since;
  }

  Function& function_of(PyCodeObject* code) {
    const auto [entry, is_new] = functions_.try_emplace(identity(code));
    Function& function = entry->second;
    if (!is_new) return function;
    function.first_line = code->co_firstlineno;
    if (memory_) {
      function.counted = origin_of(utf8(code->co_filename)) == CodeOrigin::kUser;
      function.id = memory_->codes.size();
      if (function.counted) memory_->codes.emplace_back(Py_NewRef(code));
    } else if (Lane* lane = current_lane()) {
      const auto defined = define_code(*lane, code, false);
      function.counted = defined && defined->origin == CodeOrigin::kUser;
      function.id = defined ? defined->id : 0;
    }
    return function;
  }

  Line* line_at(Function& function, int number) {
    if (number < function.first_line) return nullptr;
    const size_t index = number - function.first_line;
    if (index >= function.lines.size()) function.lines.resize(index + 1);
    Line& line = function.lines[index];
    if (!line.record) [[unlikely]] {
      const LineCountRecord record{0, 0, function.id, static_cast<uint32_t>(number)};
      if (memory_) {
        line.record = &memory_->records.emplace_back(record);
      } else if (Lane* lane = current_lane()) {
        line.record = lane->line_counts.append(record);
      }
    }
    return line.record ? &line : nullptr;
  }

  InMemory* const memory_;
  std::unordered_map<uint64_t, Function> functions_;
  std::vector<Running> frames_;
};

// One stretch of tracing, from trace_lines to untrace_lines.
uint64_t section = 0;  // odd while tracing
uint64_t tape_generation = 0;
InMemory* memory = nullptr;

struct Current {
  uint64_t section = 0;
  std::unique_ptr<ThreadCounters> counters;
};
thread_local Current current;

// Null when off. Records in the tape go with their lane, when the recording ends.
ThreadCounters* counters_here() {
  if (!(section & 1) || (!memory && tape_generation != detail::generation)) return nullptr;
  Current& here = current;
  if (here.section != section) here = {section, std::make_unique<ThreadCounters>(memory)};
  return here.counters.get();
}

int on_trace_event(PyObject*, PyFrameObject* frame, int what, PyObject*) {
  ThreadCounters* counters = counters_here();
  if (!counters) return 0;
  if (what == PyTrace_LINE) {
    counters->run_line(frame);
  } else if (what == PyTrace_CALL) {
    counters->enter(frame);
  } else if (what == PyTrace_RETURN) {
    counters->leave(frame);
  }
  return 0;
}

Hook hook{HookKind::kTrace, on_trace_event};

PyObject* trace_lines(PyObject*, PyObject* into_tape) {
  if (section & 1) Py_RETURN_NONE;
  watch_code_deaths();
  PyObject* installer = hook.install();
  if (!installer || installer == Py_None) return installer;
  ++section;
  tape_generation = detail::generation;
  memory = into_tape == Py_True ? nullptr : new InMemory;
  return installer;
}

// Returns whether the hook was still in place, and [(code, line, hits, nanoseconds)].
PyObject* untrace_lines(PyObject*, PyObject*) {
  if (ThreadCounters* counters = counters_here()) counters->leave_all();
  section += section & 1;
  const bool was_in_place = hook.remove();
  const std::unique_ptr<InMemory> collected(std::exchange(memory, nullptr));
  Owned rows(PyList_New(0));
  if (!rows) return nullptr;
  if (collected) {
    const Anchor first = calibration_anchor(), last = take_anchor();
    const double ns_per_tick =
        double(last.monotonic_ns - first.monotonic_ns) / (last.tick - first.tick);
    for (const LineCountRecord& record : collected->records) {
      const Owned row(Py_BuildValue("OIKL", collected->codes[record.code].get(), record.line,
                                    static_cast<unsigned long long>(record.hits),
                                    static_cast<long long>(record.ticks * ns_per_tick)));
      if (!row || PyList_Append(rows.get(), row.get()) < 0) return nullptr;
    }
  }
  return Py_BuildValue("NO", PyBool_FromLong(was_in_place), rows.get());
}

}  // namespace

PyMethodDef line_functions[] = {{"trace_lines", trace_lines, METH_O, nullptr},
                                {"untrace_lines", untrace_lines, METH_NOARGS, nullptr},
                                {}};

}  // namespace tapeline
