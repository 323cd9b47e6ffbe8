#include "core/carryover.h"

#include <algorithm>
#include <map>

#include "core/notes.h"
#include "gpu/format.h"

namespace tapeline {
namespace {

template <class Record, class Visit>
void each_within(std::string_view records, Tick from, Tick to, Visit visit) {
  each_record<Record>(records, [&](const Record& record) {
    if (from <= record.tick && record.tick < to) visit(record);
  });
}

// Finds, in a series of notes, those that are still needed.
class Selection {
 public:
  void define(NoteView note) { definitions_[note.number(0)] = note; }

  void need(Id id) {
    // Without recursion: this runs on the program's threads, and a stack can have 2,048 frames.
    for (std::vector<Id> pending{id}; !pending.empty();) {
      const auto found = definitions_.find(pending.back());
      if (found == definitions_.end()) {
        pending.pop_back();
      } else if (ids.insert(found->first).second) {
        const NoteView note = found->second;
        if (note.kind() == NoteKind::kModule) pending.push_back(note.number(1));
        if (note.kind() != NoteKind::kFrame) continue;
        for (const size_t index : {1, 2, 4}) pending.push_back(note.number(index));
      } else {
        kept += found->second.bytes;
        definitions_.erase(found);
      }
    }
  }

  std::string kept;
  std::unordered_set<Id> ids;

 private:
  std::unordered_map<Id, NoteView> definitions_;
};

}  // namespace

void Carryover::add_allocations(std::string_view records, Tick from, Tick to) {
  each_within<AllocationRecord>(records, from, to, [&](const AllocationRecord& record) {
    Block& block = blocks_[uint64_t{record.address}];
    if (record.tick >= block.record.tick) block = {record, true};
  });
}

void Carryover::add_frees(std::string_view records, Tick from, Tick to) {
  each_within<FreeRecord>(records, from, to, [&](const FreeRecord& record) {
    Block& block = blocks_[record.address];
    if (record.tick > block.record.tick) block = {{record.tick, 0, 0, 0, 0}, false};
  });
}

size_t Carryover::settle(Tick resumed, size_t most) {
  std::erase_if(blocks_, [&](const auto& entry) {
    return !entry.second.is_alive || entry.second.record.tick < resumed;
  });
  if (blocks_.size() <= most) return 0;
  std::vector<AllocationRecord> all = allocations();
  const size_t excess = all.size() - most;
  std::ranges::nth_element(all, all.begin() + excess, {},
                           [](const AllocationRecord& record) { return record.bytes << 8; });
  for (size_t index = 0; index < excess; ++index) blocks_.erase(uint64_t{all[index].address});
  return excess;
}

void Carryover::keep_notes(std::string_view notes, std::vector<Id> ids,
                           const std::unordered_set<uint32_t>& lanes) {
  Selection selection;
  std::map<uint32_t, NoteView> tenants;
  std::unordered_map<int64_t, NoteView> thread_names;
  std::map<std::tuple<int64_t, int64_t, bool>, NoteView> roles;
  std::string_view rest = notes;
  while (const NoteView note = NoteView::take_from(rest)) {
    const NoteKind kind = note.kind();
    if ((kind >= NoteKind::kLabel && kind <= NoteKind::kFrame) || kind == gpu::kStreamNote) {
      selection.define(note);
    } else if (kind == NoteKind::kThreadName) {
      thread_names[note.number(0)] = note;
    } else if (kind == NoteKind::kThread && lanes.contains(note.number(2))) {
      NoteView& tenant = tenants[note.number(2)];
      if (!tenant || tenant.number(1) < note.number(1)) tenant = note;
    } else if (kind == NoteKind::kRole) {
      const auto block = blocks_.find(note.number(1));
      if (block == blocks_.end() || Tick(note.number(0)) < block->second.record.tick) continue;
      roles.try_emplace({note.number(1), note.number(2), note.number(3) != 0}, note);
    }
  }
  for (const auto& [address, block] : blocks_) ids.push_back(Id{block.record.stack});
  for (const auto& [key, note] : roles) ids.push_back(note.number(3));
  for (const Id id : ids) selection.need(id);

  notes_.clear();
  for (const auto& [lane, note] : tenants) {
    notes_.append(note.bytes).append(thread_names[note.number(0)].bytes);
  }
  notes_ += selection.kept;
  for (const auto& [key, note] : roles) notes_ += note.bytes;
  ids_ = std::move(selection.ids);
}

std::vector<AllocationRecord> Carryover::allocations() const {
  std::vector<AllocationRecord> all;
  for (const auto& [address, block] : blocks_) all.push_back(block.record);
  return all;
}

}  // namespace tapeline
