#include "core/step_finder.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/hash.h"

namespace tapeline {
namespace {

// A step that fills more of them is too large to be kept whole. Its row can wait for its end.
constexpr size_t kMostStretchesAhead = 6;
constexpr size_t kEdgesInIndex = 4;

StepSign sign_named(std::string_view name) {
  if (name == "model_calls") return StepSign::kModelCalls;
  if (name == "backward_passes") return StepSign::kBackwardPasses;
  if (name == "optimizer_steps") return StepSign::kOptimizerSteps;
  return name == "declared" ? StepSign::kDeclared : StepSign::kNone;
}

// Tells models apart by their names, since their ids change from stretch to stretch.
class Models {
 public:
  void learn(NoteView note) {
    if (note.kind() == NoteKind::kModule) {
      const Id within = note.number(1);
      modules_[note.number(0)] = within ? modules_[within] : mix(0, note.first_text());
    } else if (note.kind() == NoteKind::kFrame) {
      const Id outer = outermost_[note.number(1)];
      outermost_[note.number(0)] = outer ? outer : note.number(4);
    }
  }

  uint64_t of(Id stack) { return modules_[outermost_[stack]]; }

 private:
  std::unordered_map<Id, uint64_t> modules_;
  std::unordered_map<Id, Id> outermost_;  // each frame's outermost module
};

}  // namespace

void StepFinder::Meanings::learn(NoteView note) {
  if (note.kind() != NoteKind::kLabel) return;
  const Id id = note.number(0);
  const auto kind = static_cast<LabelKind>(note.number(1));
  const std::string_view name = note.first_text();
  if (kind == LabelKind::kCompile) compilations.insert(id);
  if (kind == LabelKind::kBatch) batches[id] = name == "training";
  if (const size_t space = kind == LabelKind::kStepCount ? name.find(' ') : name.npos;
      space != name.npos) {
    Count& count = counts[id] = {sign_named(name.substr(0, space)), 0};
    std::from_chars(name.data() + space + 1, name.data() + name.size(), count.loop);
  }
}

template <class Visit>
void StepFinder::Window::each_of_notes(Visit visit) const {
  each_note(older_notes, visit);
  for (const Chunk* chunk : contents.chunks(ChunkKind::kNotes, until)) {
    each_note(contents.read(*chunk), visit);
  }
}

bool StepFinder::has_whole_step(const std::deque<Edge>& edges) {
  return edges.size() > 2 || (edges.size() == 2 && !edges[1].is_within_round);
}

std::vector<StepRecord> StepFinder::steps_before(Tick horizon, Contents& contents,
                                                 std::string_view older_notes) {
  scan({contents, older_notes, contents.start_after(horizon, 1)});
  const auto awaits_end = [&](const auto& loop) {
    const std::deque<Edge>& edges = loop.second;
    const Edge& last = edges[edges.size() - 1 - (edges.size() > 1 && edges.back().is_within_round)];
    return last_horizon_ <= last.tick && last.tick < horizon;
  };
  // The first step may be large too, and nothing says that it has begun.
  if (!last_horizon_ || std::ranges::any_of(edges_, awaits_end)) {
    scan({contents, older_notes, contents.start_after(horizon, kMostStretchesAhead)});
  }
  last_horizon_ = horizon;

  std::vector<StepRecord> steps;
  Tick earliest = horizon;
  for (auto& [loop, edges] : edges_) {
    for (; has_whole_step(edges) && edges[0].tick < horizon; edges.pop_front()) {
      const Edge &first = edges[0], &next = edges[1];
      if (next.follows_pause || next.number != first.number + 1) continue;
      const auto compiled = compilations_.lower_bound(first.tick);
      const bool has_compiled = compiled != compilations_.end() && *compiled < next.tick;
      steps.push_back(
          {first.tick, next.tick, first.number, loop, uint16_t(has_compiled * kHasCompiled)});
    }
    if (!loop) earliest = std::min(earliest, edges[0].tick);
  }
  // While no step ends, the first compilation says all that is needed.
  compilations_.erase(compilations_.begin(), compilations_.lower_bound(earliest));
  if (!compilations_.empty() && *compilations_.begin() < horizon) {
    compilations_.erase(std::next(compilations_.begin()), compilations_.lower_bound(horizon));
  }
  return steps;
}

void StepFinder::scan(const Window& window) {
  Meanings meanings;
  window.each_of_notes([&](NoteView note) { meanings.learn(note); });
  find_compilations(window, meanings.compilations);

  const bool needs_calls = edges_.empty() || leading_model_;
  std::vector<Point> counts, calls;
  for (const Chunk* chunk : window.contents.chunks(ChunkKind::kPoints, window.until)) {
    each_record<PointRecord>(window.contents.read(*chunk), [&](const PointRecord& point) {
      if (point.tick <= latest_point_ || point.tick >= window.until) return;
      if (meanings.counts.contains(point.label)) {
        counts.push_back({point, chunk->head.lane});
      } else if (needs_calls && meanings.batches.contains(point.label)) {
        calls.push_back({point, chunk->head.lane});
      }
    });
  }
  for (std::vector<Point>* points : {&counts, &calls}) {
    std::ranges::stable_sort(*points, {}, [](const Point& point) { return point.record.tick; });
    if (!points->empty()) latest_point_ = std::max(latest_point_, points->back().record.tick);
  }
  for (const Point& call : calls) {
    if (first_training_call_) break;
    if (meanings.batches[call.record.label]) first_training_call_ = call.record.tick;
  }
  for (const Point& point : counts) add_count(window, meanings.counts[point.record.label], point);
  if (edges_.empty() || leading_model_) add_calls(window, calls);
}

void StepFinder::add_count(const Window& window, Count count, const Point& point) {
  const double finished = point.record.value;
  if (count.sign < sign_ || count.sign == StepSign::kNone) return;
  if (!(finished >= 0 && finished < 1U << 31)) return;
  if (count.sign > sign_ || leading_model_) {
    sign_ = count.sign;
    edges_.clear();
    leading_model_.reset();
  }
  const uint32_t number = std::ceil(finished);
  if (number == 1 && edges_.empty()) {
    const Tick start = start_of_first_step(window);
    if (start < point.record.tick) add_edge(window.contents, count.loop, {start, 0, point.lane});
  }
  add_edge(window.contents, count.loop,
           {point.record.tick, number, point.lane, number != finished});
}

// Nothing counts it. As for a reader, a declared one begins with the process, and any other with
// its model's call or else with an operator that autograd follows.
Tick StepFinder::start_of_first_step(const Window& window) const {
  if (sign_ == StepSign::kDeclared) return header_.get().start.tick;
  if (first_training_call_) return first_training_call_;
  Tick first = ~Tick{0};
  for (const Chunk* chunk : window.contents.chunks(ChunkKind::kSpans, window.until)) {
    each_record<SpanRecord>(window.contents.read(*chunk), [&](const SpanRecord& span) {
      if (span.flags_and_covered >> kSpanFlagShift & (kHasLink | kStartsModelCall)) {
        first = std::min(first, Tick{span.start});
      }
    });
  }
  return last_horizon_ ? ~Tick{0} : first;
}

// The model that leads has the most time until the next call, of those that are called again. It
// leads for as long as it is called.
void StepFinder::add_calls(const Window& window, const std::vector<Point>& calls) {
  if (calls.empty()) return;
  Models models;
  window.each_of_notes([&](NoteView note) { models.learn(note); });
  struct Use {
    size_t calls = 0;
    Tick busy = 0;
  };
  std::map<uint64_t, Use> uses;
  for (size_t index = 0; index < calls.size(); ++index) {
    const PointRecord& call = calls[index].record;
    Use& use = uses[models.of(call.stack)];
    ++use.calls;
    if (index + 1 < calls.size()) use.busy += calls[index + 1].record.tick - call.tick;
  }
  const auto claim = [](const auto& one) {
    return std::pair(one.second.calls > 1, one.second.busy);
  };
  const auto& [busiest, its_use] = *std::ranges::max_element(uses, {}, claim);
  if (!leading_model_ || (!uses.contains(*leading_model_) && its_use.calls > 1)) {
    // Others that are called as often are of the same round, which starts with the first.
    const auto first = std::ranges::find_if(calls, [&, least = its_use.calls](const Point& call) {
      return uses[models.of(call.record.stack)].calls >= least;
    });
    const uint64_t model = models.of(first->record.stack);
    leading_model_ = uses[model].calls <= its_use.calls + 1 ? model : busiest;
  }
  sign_ = StepSign::kModelCalls;
  for (const auto& [call, lane] : calls) {
    if (models.of(call.stack) != *leading_model_) continue;
    const uint32_t number = edges_.empty() ? 0 : edges_[0].back().number + 1;
    add_edge(window.contents, 0, {call.tick, number, lane});
  }
}

// The last word on each number holds, as for a reader.
void StepFinder::add_edge(const Contents& contents, uint16_t loop, Edge edge) {
  std::deque<Edge>& edges = edges_[loop];
  // The same count is written before a pause and after the resume, so a step may end at the first.
  const bool is_resumed = !edges.empty() && contents.resume_before(edge.tick) > edges.back().tick;
  while (!is_resumed && !edges.empty() && edges.back().number >= edge.number) edges.pop_back();
  edge.follows_pause = !edges.empty() && contents.resume_before(edge.tick) > edges.back().tick;
  edges.push_back(edge);
}

void StepFinder::find_compilations(const Window& window, const std::unordered_set<Id>& labels) {
  if (labels.empty()) return;
  for (const Chunk* chunk : window.contents.chunks(ChunkKind::kSpans, window.until)) {
    each_record<SpanRecord>(window.contents.read(*chunk), [&](const SpanRecord& span) {
      if (labels.contains(Id{span.label})) compilations_.insert(Tick{span.start});
    });
  }
}

void StepFinder::note_edges(Bundle& index) const {
  for (const auto& [loop, edges] : edges_) {
    for (size_t at = 0; at < std::min(edges.size(), kEdgesInIndex); ++at) {
      const Edge& edge = edges[at];
      if (edge.is_within_round && at + 1 == edges.size()) break;
      index.note(NoteKind::kStepEdge, {loop, edge.number, int64_t(edge.tick), edge.lane});
    }
  }
}

}  // namespace tapeline
