#include "core/history.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/clock.h"
#include "core/os.h"

namespace tapeline {
namespace {

// As in docs/long-jobs.md.
constexpr size_t kSlowestSteps = 10, kSlowestOfWarmUp = 2;
constexpr uint64_t kShareOfRows = 8, kMostBytesOfRows = 24'000'000;
constexpr uint64_t kShareOfSlowest = 4, kMostBytesOfSlowest = 320'000'000;
constexpr uint64_t kMostBytesOfStep = 64'000'000;  // it is copied through memory

constexpr size_t kMostAnchors = 32;

// Such steps are slow in every run, so they have places of their own and the last claim to room.
bool is_warm_up(const StepRecord& step) { return !step.number || step.flags & kHasCompiled; }

size_t places_for(const StepRecord& step) {
  return is_warm_up(step) ? kSlowestOfWarmUp : kSlowestSteps;
}

bool goes_before(const StepRecord& one, const StepRecord& other) {
  if (is_warm_up(one) != is_warm_up(other)) return is_warm_up(other);
  return one.end - one.start > other.end - other.start;
}

std::vector<StepRecord> slowest_of(std::vector<StepRecord> steps) {
  const auto warm_up = std::ranges::partition(steps, std::not_fn(is_warm_up));
  std::vector<StepRecord> slowest(kSlowestSteps + kSlowestOfWarmUp);
  auto end = std::partial_sort_copy(steps.begin(), warm_up.begin(), slowest.begin(),
                                    slowest.begin() + kSlowestSteps, goes_before);
  end = std::partial_sort_copy(warm_up.begin(), warm_up.end(), end, end + kSlowestOfWarmUp,
                               goes_before);
  slowest.erase(end, slowest.end());
  return slowest;
}

}  // namespace

void History::take_in(Contents& contents, const Carryover& carryover, Tick from, Tick horizon) {
  const StepSign sign = finder_.sign();
  const std::vector<StepRecord> steps = finder_.steps_before(horizon, contents, carryover.notes());
  if (finder_.sign() != sign) {
    rows_.clear(unused_);
    for (SlowStep& slow : slowest_) let_go(slow);
    slowest_.clear();
  }
  rows_.add(steps);
  for (const StepRecord& step : slowest_of(steps)) {
    const auto place = std::ranges::find_if(
        slowest_, [&](const SlowStep& other) { return goes_before(step, other.step); });
    const uint64_t room = step.start < from ? 0 : room_for(step);
    SlowStep& slow = *slowest_.insert(place, {step});
    if (auto copy = room ? copy_step(step, contents, carryover, from, room) : std::nullopt) {
      slow.bytes = os::whole_pages(copy->bundle.bytes() + 1);
      slow.unsaved = std::move(copy->bundle);
      slow.ids = std::move(copy->ids);
    }
    trim();
  }
  trim();
}

uint64_t History::share(uint64_t divisor, uint64_t most_bytes) const {
  return std::min(space_.limit() / divisor, most_bytes) >>
         (space_.limit() > shrunk_at_ ? 0 : shrinkings_);
}

// What the slower ones leave it. None if they have all the places.
uint64_t History::room_for(const StepRecord& step) const {
  uint64_t room = share(kShareOfSlowest, kMostBytesOfSlowest);
  size_t places = places_for(step);
  for (const SlowStep& slow : slowest_) {
    if (goes_before(step, slow.step)) break;
    room -= std::min(room, slow.bytes);
    if (slow.bytes && is_warm_up(slow.step) == is_warm_up(step) && !--places) return 0;
  }
  return std::min(room, kMostBytesOfStep);
}

// A step that is not whole takes no other's place. It is listed while it is among the slowest, so
// that a reader can say so.
void History::trim() {
  uint64_t room = share(kShareOfSlowest, kMostBytesOfSlowest);
  size_t listed[2] = {}, whole[2] = {};
  for (auto slow = slowest_.begin(); slow != slowest_.end();) {
    const bool sort = is_warm_up(slow->step);
    if (slow->bytes > room || whole[sort] == places_for(slow->step)) let_go(*slow);
    room -= slow->bytes;
    whole[sort] += slow->bytes != 0;
    const bool stays = listed[sort]++ < places_for(slow->step) || slow->bytes;
    slow = stays ? std::next(slow) : slowest_.erase(slow);
  }
}

void History::let_go(SlowStep& slow) {
  unused_.insert(unused_.end(), slow.extents.begin(), slow.extents.end());
  slow = {slow.step};
}

int History::save(const os::File& file, Tick horizon, std::vector<Extent>& unused) {
  if (finder_.sign() == StepSign::kNone) return 0;
  const auto stands_alone = [&](const StepRecord& step) {
    return !step.number || std::ranges::any_of(slowest_, [&](const SlowStep& slow) {
      return slow.step.start == step.start && slow.step.loop == step.loop;
    });
  };
  Bundle index;
  const uint64_t most_bytes = share(kShareOfRows, kMostBytesOfRows);
  if (const int error = rows_.save(file, space_, most_bytes, stands_alone, index, unused_)) {
    return error;
  }
  note_anchors(index);
  finder_.note_edges(index);

  for (SlowStep& slow : slowest_) {
    const uint64_t for_index = index.bytes() + 2 * os::page_bytes();
    if (slow.unsaved && slow.bytes + for_index <= space_.room()) {
      ++step_head_.latest;
      const int error = slow.unsaved->write(file, space_, step_head_, slow.extents);
      if (error && error != ENOBUFS) return error;
      if (error) {
        if (const int error = space_.give_back(file, std::exchange(slow.extents, {}))) return error;
      } else {
        slow.unsaved.reset();
        slow.bundle = step_head_.latest;
      }
    }
    const StepRecord& step = slow.step;
    index.note(NoteKind::kSlowStep, {slow.bundle, step.loop, step.number, int64_t(step.start),
                                     int64_t(step.end), step.flags});
  }
  index.note(NoteKind::kHistory,
             {int64_t(finder_.sign()), rows_.first_block(), rows_.next_block()});

  for (std::vector<Extent>* extents : {&index_, &unused_}) {
    unused.insert(unused.end(), extents->begin(), extents->end());
    extents->clear();
  }
  index_head_.latest = horizon;
  const int error = index.write(file, space_, index_head_, index_);
  lacks_index_ = error == ENOBUFS;
  return lacks_index_ ? 0 : error;
}

// Over days the rate of ticks wanders, and the ring drops the anchors that say how.
void History::note_anchors(Bundle& index) {
  const Anchor anchor = take_anchor();
  if (anchors_.size() < 2 ||
      (anchor.tick - anchors_.back().tick) * kMostAnchors > anchor.tick - anchors_.front().tick) {
    anchors_.push_back(anchor);
  }
  if (anchors_.size() > kMostAnchors) {
    const auto around = [&](size_t at) { return anchors_[at + 1].tick - anchors_[at - 1].tick; };
    size_t closest = 1;
    for (size_t at = 2; at + 1 < anchors_.size(); ++at) {
      if (around(at) < around(closest)) closest = at;
    }
    anchors_.erase(anchors_.begin() + closest);
  }
  for (const Anchor& one : anchors_) {
    index.note(NoteKind::kAnchor, {int64_t(one.tick), one.monotonic_ns, one.wall_ns});
  }
}

bool History::lacks_room() const {
  return lacks_index_ ||
         std::ranges::any_of(slowest_, [](const SlowStep& slow) { return bool(slow.unsaved); });
}

void History::give_up_waiting() {
  if (lacks_index_) header_.count(Loss::kNoRoomInRing), shrink();
  for (SlowStep& slow : slowest_) {
    if (slow.unsaved) let_go(slow);
  }
}

void History::shrink() {
  if (std::exchange(shrunk_at_, space_.limit()) < space_.limit()) shrinkings_ = 0;
  shrinkings_ = std::min(shrinkings_ + 1, 32);
}

void History::add_ids_to(std::unordered_set<Id>& ids) const {
  for (const SlowStep& slow : slowest_) ids.insert(slow.ids.begin(), slow.ids.end());
}

}  // namespace tapeline
