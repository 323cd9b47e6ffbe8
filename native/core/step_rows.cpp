#include "core/step_rows.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/os.h"

namespace tapeline {
namespace {

constexpr size_t kHeadsOfBlock = 2 * sizeof(ChunkHeader);
constexpr size_t kLeastRanges = 64, kMostRanges = 2000;

}  // namespace

void StepRows::add(const std::vector<StepRecord>& steps) {
  newest_.insert(newest_.end(), steps.begin(), steps.end());
}

int StepRows::save(const os::File& file, Space& space, uint64_t most_bytes,
                   const StandsAlone& stands_alone, Bundle& index, std::vector<Extent>& unused) {
  // The index is written again and again, so it gets a small part of the room.
  const uint64_t small_part = most_bytes / 32;
  const size_t one_block = os::whole_pages(std::clamp<uint64_t>(small_part / 4, 1, 64 << 10));
  const size_t rows_in_block = (one_block - kHeadsOfBlock) / sizeof(StepRecord);
  const size_t most_ranges =
      std::clamp<size_t>(small_part / sizeof(StepRangeRecord), kLeastRanges, kMostRanges);
  while (block_bytes_ + newest_.size() / rows_in_block * one_block > most_bytes) {
    if (blocks_.empty()) {
      for (size_t row = 0; row < rows_in_block; ++row, newest_.pop_front()) {
        merge({newest_.front(), 1}, stands_alone);
      }
    } else {
      merge_oldest_block(file, stands_alone);
      block_bytes_ -= bytes_in(blocks_.front());
      unused.insert(unused.end(), blocks_.front().begin(), blocks_.front().end());
      blocks_.pop_front();
    }
  }
  while (newest_.size() >= rows_in_block) {
    Bundle block;
    for (size_t row = 0; row < rows_in_block; ++row) block.add(ChunkKind::kSteps, 0, newest_[row]);
    std::vector<Extent> extents;
    head_.latest = next_block_;
    if (const int error = block.write(file, space, head_, extents)) {
      if (error != ENOBUFS) return error;
      if (const int error = space.give_back(file, extents)) return error;
      break;  // until the next stretch has gone
    }
    newest_.erase(newest_.begin(), newest_.begin() + rows_in_block);
    block_bytes_ += bytes_in(extents);
    blocks_.push_back(std::move(extents));
    ++next_block_;
  }

  while (range_count_ > most_ranges + ranges_.size() && width_ < uint64_t{1} << 31) {
    width_ *= 2;
    range_count_ = 0;
    for (const auto& [loop, ranges] : std::exchange(ranges_, {})) {
      for (const StepRangeRecord& range : ranges) merge(range, stands_alone);
    }
  }
  for (const auto& [loop, ranges] : ranges_) {
    for (const StepRangeRecord& range : ranges) index.add(ChunkKind::kStepRanges, 0, range);
  }
  for (const StepRecord& step : newest_) index.add(ChunkKind::kSteps, 0, step);
  return 0;
}

void StepRows::merge_oldest_block(const os::File& file, const StandsAlone& stands_alone) {
  for (const Extent& extent : blocks_.front()) {
    std::string bytes(extent.bytes, '\0');
    file.read(bytes.data(), bytes.size(), extent.offset);
    ChunkHeader section;
    std::memcpy(&section, &bytes[sizeof(ChunkHeader)], sizeof section);
    each_record<StepRecord>(std::string_view(bytes).substr(kHeadsOfBlock, section.used),
                            [&](const StepRecord& step) { merge({step, 1}, stands_alone); });
  }
}

void StepRows::merge(const StepRangeRecord& range, const StandsAlone& stands_alone) {
  const auto is_alone = [&](const StepRangeRecord& one) {
    return one.count == 1 && stands_alone(one.all);
  };
  std::vector<StepRangeRecord>& ranges = ranges_[range.all.loop];
  if (!ranges.empty() && !is_alone(range) && !is_alone(ranges.back())) {
    StepRangeRecord& last = ranges.back();
    const uint64_t count = uint32_t(range.all.number - last.all.number) + range.count;
    if (count <= width_) {
      last.all.end = range.all.end;
      last.all.flags |= range.all.flags;
      last.count = count;
      return;
    }
  }
  ++range_count_;
  ranges.push_back(range);
}

void StepRows::clear(std::vector<Extent>& unused) {
  for (const auto& block : blocks_) unused.insert(unused.end(), block.begin(), block.end());
  blocks_.clear();
  ranges_.clear();
  newest_.clear();
  range_count_ = block_bytes_ = 0;
  width_ = 2;
}

}  // namespace tapeline
