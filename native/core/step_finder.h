// Finds the steps among the points that a ring is going to drop, so that recording them costs
// nothing more. It goes by the recorder's counts, and where there are none by calls of the model.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "core/bundle.h"
#include "core/contents.h"

namespace tapeline {

class StepFinder {
 public:
  explicit StepFinder(Header& header) : header_(header) {}

  // Those that began before `horizon`, have ended, and were not given before. `older_notes` are
  // those that the ring has restated.
  std::vector<StepRecord> steps_before(Tick horizon, Contents& contents,
                                       std::string_view older_notes);
  // When it changes, the steps so far were none.
  StepSign sign() const { return sign_; }
  // Where a reader can join the steps that it finds to these.
  void note_edges(Bundle& index) const;

 private:
  struct Edge {
    Tick tick;
    uint32_t number;  // of the step that begins
    uint32_t lane;
    bool is_within_round = false;  // of several optimizers, so that a later one may take its place
    bool follows_pause = false;
  };

  struct Count {
    StepSign sign;
    uint16_t loop;
  };

  struct Meanings {
    std::unordered_map<Id, Count> counts;
    std::unordered_map<Id, bool> batches;  // whether the model was training
    std::unordered_set<Id> compilations;

    void learn(NoteView note);
  };

  struct Point {
    PointRecord record;
    uint32_t lane;
  };

  struct Window {
    Contents& contents;
    std::string_view older_notes;
    Tick until;

    template <class Visit>
    void each_of_notes(Visit visit) const;
  };

  void scan(const Window& window);
  void add_count(const Window& window, Count count, const Point& point);
  void add_calls(const Window& window, const std::vector<Point>& calls);
  void add_edge(const Contents& contents, uint16_t loop, Edge edge);
  Tick start_of_first_step(const Window& window) const;
  void find_compilations(const Window& window, const std::unordered_set<Id>& labels);
  static bool has_whole_step(const std::deque<Edge>& edges);

  Header& header_;
  StepSign sign_ = StepSign::kNone;
  std::map<uint16_t, std::deque<Edge>> edges_;  // by loop, from the first step that has no row
  Tick latest_point_ = 0, last_horizon_ = 0;
  Tick first_training_call_ = 0, first_operator_ = 0;
  std::optional<uint64_t> leading_model_;
  std::set<Tick> compilations_;  // their starts
};

}  // namespace tapeline
