// Everything that one thread writes, and how its spans nest.
//
// Most spans form one stack. A span opened inside a generator or coroutine (its `owner`) stays open
// while other code runs on the thread, so each owner has a stack of its own, which encloses new
// spans only while that owner is running.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <string_view>
#include <unordered_map>

#include "core/clock.h"
#include "core/format.h"
#include "core/intern.h"
#include "core/notes.h"
#include "core/stream.h"
#include "core/tape.h"

namespace tapeline {

// What steers the recorder is kept here, and never read back from `record`. That lies in the file,
// which anyone may overwrite.
struct OpenSpan {
  OpenSpanRecord* record;
  Tick start;  // 0 unless it is open
  Tick ended;  // set by another thread that has ended it
  Id stack;
  uint32_t flags;
  uint32_t open_children;
  uint32_t ordinal;
  uint32_t descendants;
  bool detached;
  bool is_followed;  // of the slot: the sampler looks at where its spans' owners are
  OpenSpan* parent;
  OpenSpan* below;    // next in its stack, or in the free list
  OpenSpan* resumed;  // Placement::resumed when it began
  const void* owner;
  const void* token;
  const void* frame;
  const void* instruction;
};

struct Placement {
  Id stack = 0;
  uint32_t flags = 0;
  OpenSpan* resumed = nullptr;  // the innermost open span of the innermost running owner
  const void* owner = nullptr;
  bool detached = false;  // asynchronous work: has no parent and no children
};

class Lane {
 public:
  static constexpr size_t kMostOpenSpans = 1 << 18;

  Lane(std::shared_ptr<Tape> tape, uint32_t number, uint64_t generation);
  void give_to_calling_thread();
  // For a ring, which is going to drop the notes that were written so far. Whoever keeps an id
  // across events, other than in an open span, must drop it when `forgettings` changes.
  void forget_definitions();
  uint64_t forgettings() const { return forgettings_; }
  uint64_t definitions() const { return definitions_; }

  bool note(NoteKind kind, Numbers numbers, Texts texts = {});
  Id find(uint64_t key) const { return interned_.find(key); }
  Id find_in_turn(uint64_t key, InternCache::Series series) {
    return interned_.find_in_turn(key, series);
  }
  void remember(uint64_t key, Id id) { interned_.insert(key, id); }
  // Writes a note whose first number is a new id, and returns the id: 0 if the tape has ended.
  Id define(uint64_t key, NoteKind kind, Numbers numbers, Texts texts = {});
  Id define_label(uint64_t key, LabelKind kind, std::string_view name, std::string_view shapes = {},
                  std::string_view dtypes = {}, std::string_view args = {});

  // Null when the span cannot be recorded.
  OpenSpan* begin(Id label, const Placement& placement, const void* token = nullptr,
                  uint32_t link = 0);
  void end(OpenSpan* span, Tick tick);
  // Ends the innermost span of the main stack that began with `token`, if there is one.
  void end_matching(const void* token, Tick tick);
  // The one method that another thread may call.
  void end_from_elsewhere(OpenSpan* span, Tick tick);

  void point(Id label, Id stack, double value);
  // Keeps the tick rate known.
  void keep_time(Tick tick) {
    if (tick > next_anchor_) [[unlikely]] {
      write_anchor(tick);
    }
  }

  OpenSpan* top() const { return top_; }
  OpenSpan* enclosing(OpenSpan* resumed) const {
    // The top of the main stack is further in only if it began during this run of the owner.
    return resumed && resumed->start && (!top_ || top_->resumed != resumed) ? resumed : top_;
  }
  bool has_owners() const { return has_owners_; }
  OpenSpan* top_of(const void* owner) const;
  Tape& tape() const { return *tape_; }
  uint32_t number() const { return number_; }
  uint64_t generation() const { return generation_; }

 private:
  void write_anchor(Tick tick);
  bool add_slot();
  void push_aside(OpenSpan* span);
  void unlink(OpenSpan* span);
  void finish(OpenSpan* span, Tick tick);
  void retire(OpenSpan* span, Tick tick);
  void collect_foreign_ends();

  // What every event touches comes first: an operator pushes most of the lane out of the cache.
  alignas(64) OpenSpan* top_ = nullptr;
  OpenSpan* free_ = nullptr;
  Tick latest_ = 0;
  Tick* published_latest_ = nullptr;
  Tick next_anchor_ = 0;
  uint32_t begun_ = 0;
  std::atomic<bool> has_foreign_ends_{false};
  bool has_owners_ = false;

 public:
  // For the layers above, which keep no per-thread state of their own.
  bool thread_is_named = false;
  uint64_t model_call = 0;
  uint64_t changes_seen = 0;
  struct Handover {
    const void* outermost_operator = nullptr;  // its token, while the thread has one open
    Id lent_stack = 0;
    bool is_in_pool = false;
  } handover;

 private:
  InternCache interned_;
  const std::shared_ptr<Tape> tape_;  // before the streams, which give their chunks back to it
  Stream spans_, slots_, notes_, points_;
  const uint32_t number_;
  const uint64_t generation_;
  uint64_t forgettings_ = 0, definitions_ = 0;
  std::unordered_map<const void*, OpenSpan*> owned_;
  std::deque<OpenSpan> all_slots_;
  const Tick created_;

 public:
  Stream samples, line_counts, allocations, frees, core_use, awaits, device_work;
};

[[gnu::always_inline]] inline OpenSpan* Lane::begin(Id label, const Placement& placement,
                                                    const void* token, uint32_t link) {
  if (has_foreign_ends_.load(std::memory_order_relaxed)) [[unlikely]] {
    collect_foreign_ends();
  }
  if (!label || (!free_ && !add_slot())) [[unlikely]] {
    return nullptr;
  }
  OpenSpan* parent = placement.detached ? nullptr : enclosing(placement.resumed);
  OpenSpan* span = free_;
  free_ = span->below;
  OpenSpanRecord& record = *span->record;
  record.parent_start = parent ? parent->start : 0;
  record.covered = 0;
  record.label = label;
  record.stack = span->stack = placement.stack;
  record.link = link;
  record.flags = span->flags = placement.flags;
  span->ordinal = ++begun_;
  span->descendants = 0;
  span->detached = placement.detached;
  span->parent = parent;
  span->resumed = placement.resumed;
  span->owner = placement.owner;
  span->token = token;
  span->frame = nullptr;
  if (placement.owner || placement.detached) [[unlikely]] {
    push_aside(span);
  } else {
    span->below = top_;
    top_ = span;
  }

  const Tick tick = now();
  latest_ = tick > latest_ ? tick : latest_ + 1;
  if (parent) {
    if (!parent->open_children) parent->record->covered_since = latest_;
    parent->record->open_children = ++parent->open_children;
  }
  span->start = latest_;
  __atomic_store_n(&record.start, latest_, __ATOMIC_RELEASE);
  __atomic_store_n(published_latest_, latest_, __ATOMIC_RELEASE);
  return span;
}

[[gnu::always_inline]] inline void Lane::end(OpenSpan* span, Tick tick) {
  if (has_foreign_ends_.load(std::memory_order_relaxed)) [[unlikely]] {
    collect_foreign_ends();
  }
  latest_ = tick > latest_ ? tick : latest_;
  finish(span, latest_);
  keep_time(tick);
}

[[gnu::always_inline]] inline void Lane::end_matching(const void* token, Tick tick) {
  OpenSpan* span = top_;
  while (span && span->token != token) span = span->below;
  if (span) end(span, tick);
}

[[gnu::always_inline]] inline void Lane::finish(OpenSpan* span, Tick tick) {
  if (span == top_) [[likely]] {
    top_ = span->below;
  } else {
    unlink(span);
  }
  OpenSpanRecord& record = *span->record;
  Tick covered = record.covered;
  if (span->open_children && tick > record.covered_since) covered += tick - record.covered_since;
  uint64_t flags = span->flags;
  if (begun_ - span->ordinal != span->descendants || span->detached) flags |= kOverlaps;
  if (!spans_.append(SpanRecord{span->start, record.parent_start, tick - span->start,
                                flags << kSpanFlagShift | covered, record.label, span->stack,
                                record.link})) [[unlikely]] {
    record.ended = tick;  // the file takes no more, but the slot is in it already
    return;
  }
  span->start = 0;
  __atomic_store_n(&record.start, 0, __ATOMIC_RELEASE);
  if (!span->open_children) retire(span, tick);
}

// A span that ends before its children keeps its slot, and keeps covering its parent, until they
// have ended too.
inline void Lane::retire(OpenSpan* span, Tick tick) {
  do {
    OpenSpan* parent = span->parent;
    span->below = free_;
    free_ = span;
    if (!parent) return;
    parent->descendants += span->descendants + 1;
    OpenSpanRecord& record = *parent->record;
    record.open_children = --parent->open_children;
    if (parent->open_children) return;
    if (tick > record.covered_since) record.covered += tick - record.covered_since;
    span = parent;
  } while (!span->start);
}

}  // namespace tapeline
