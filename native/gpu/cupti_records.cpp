// From CUPTI's buffers to the tape, on whichever thread CUPTI delivers them.
#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <span>

#include "gpu/cupti.h"
#include "gpu/work.h"

namespace tapeline::gpu::cupti {
namespace {

// A busy device's buffer comes back only when it is full, so a kill loses up to this much.
constexpr size_t kBufferBytes = 1 << 20;
constexpr int64_t kClockSlackNs = 60'000'000'000;

// The names that torch's profiler gives, so that tapes and imported traces compare.
constexpr const char* kDirections[] = {"Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA",
                                       "AtoD",    "DtoA", "DtoD", "HtoH", "PtoP"};
constexpr const char* kMemories[] = {"Unknown", "Pageable", "Pinned",        "Device",
                                     "Array",   "Managed",  "Device Static", "Managed Static"};

std::string word(std::span<const char* const> words, size_t index) {
  return words[index < words.size() ? index : 0];
}

std::string demangled(const char* name) {
  if (!std::string_view(name).starts_with("_Z")) return name;
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

std::string json_of(const int32_t (&sizes)[3]) {
  return '[' + std::to_string(sizes[0]) + ',' + std::to_string(sizes[1]) + ',' +
         std::to_string(sizes[2]) + ']';
}

Id label_of(Lane& lane, const Kernel& kernel) {
  const char* name = kernel.name ? kernel.name : "(unnamed kernel)";
  uint64_t key = label_key(kKernel, name);
  for (const int32_t size : kernel.grid) key = mix(key, static_cast<uint64_t>(size));
  for (const int32_t size : kernel.block) key = mix(key, static_cast<uint64_t>(size));
  if (const Id known = lane.find(key)) return known;
  const std::string args =
      "{\"grid\":" + json_of(kernel.grid) + ",\"block\":" + json_of(kernel.block) + '}';
  return lane.define_label(key, kKernel, demangled(name), {}, {}, args);
}

Id sized_label(Lane& lane, LabelKind kind, const std::string& name, uint64_t bytes) {
  const uint64_t key = mix(label_key(kind, name), bytes);
  if (const Id known = lane.find(key)) return known;
  return lane.define_label(key, kind, name, {}, {}, "{\"bytes\":" + std::to_string(bytes) + '}');
}

template <class Copy>
Id label_of(Lane& lane, const Copy& copy) {
  const std::string name = "Memcpy " + word(kDirections, copy.direction) + " (" +
                           word(kMemories, copy.from) + " -> " + word(kMemories, copy.to) + ')';
  return sized_label(lane, kMemcpy, name, copy.bytes);
}

Id label_of(Lane& lane, const Memset& fill) {
  return sized_label(lane, kMemset, "Memset (" + word(kMemories, fill.memory) + ')', fill.bytes);
}

class Delivery {
 public:
  // A timestamp callback would be simpler, but it is process-wide, and torch sets it too.
  explicit Delivery(Lane& lane) : lane_(lane) {
    int64_t narrowest = INT64_MAX;
    for (int attempt = 0; attempt < 3; ++attempt) {
      uint64_t theirs = 0;
      const int64_t before = os::monotonic_ns();
      api.cuptiGetTimestamp(&theirs);
      now_ns_ = os::monotonic_ns();
      if (now_ns_ - before < narrowest) {
        narrowest = now_ns_ - before;
        offset_ns_ = before + narrowest / 2 - theirs;
      }
    }
  }

  void add(const Activity* record) {
    switch (*record) {
      case Activity::kKernel:
        return write(*reinterpret_cast<const Kernel*>(record));
      case Activity::kMemcpy:
        return write(*reinterpret_cast<const Memcpy*>(record));
      case Activity::kPeerMemcpy:
        return write(*reinterpret_cast<const PeerMemcpy*>(record));
      case Activity::kMemset:
        return write(*reinterpret_cast<const Memset*>(record));
    }
  }

  size_t unfinished = 0, misplaced = 0;

 private:
  template <class Record>
  void write(const Record& record) {
    const auto start_ns = static_cast<int64_t>(record.start + offset_ns_);
    if (!record.start || record.end < record.start) {
      ++unfinished;
    } else if (start_ns < started_ns - kClockSlackNs || start_ns > now_ns_ + kClockSlackNs) {
      ++misplaced;
    } else {
      lane_.device_work.append(WorkRecord{start_ns, static_cast<int64_t>(record.end - record.start),
                                          0, record.correlation, label_of(lane_, record),
                                          stream_id(lane_, "cuda", record.device, record.stream)});
    }
  }

  Lane& lane_;
  int64_t now_ns_ = 0;
  uint64_t offset_ns_ = 0;
};

void deliver(Lane& lane, uint8_t* buffer, size_t used) {
  Delivery delivery(lane);
  Activity* record = nullptr;
  Result result;
  while ((result = api.cuptiActivityGetNextRecord(buffer, used, &record)) == kSuccess) {
    delivery.add(record);
  }
  report_unfinished(delivery.unfinished + (result != kEndOfBuffer));
  report("device_clock", delivery.misplaced,
         "Device work is missing: its times were far from the host's. The wall clock jumped, or "
         "another tool changed CUPTI's clock.");
}

}  // namespace

void give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  // Without a buffer, CUPTI drops records and counts them.
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *bytes = *buffer ? kBufferBytes : 0;
  *most_records = 0;
}

void take_buffer(void*, uint32_t, uint8_t* buffer, size_t, size_t used) {
  if (Lane* lane = buffer && used ? current_lane() : nullptr) {
    try {
      deliver(*lane, buffer, used);
    } catch (const std::exception&) {
      report("internal_error", 1, "Device work was dropped after a fault in tapeline.");
    }
  }
  std::free(buffer);
  report_dropped();
}

void report_dropped() {
  size_t dropped = 0;
  if (api.cuptiActivityGetNumDroppedRecords(nullptr, 0, &dropped) != kSuccess) return;
  report("device_records_dropped", dropped,
         "CUPTI ran out of room and dropped records, so device time is too low.");
}

}  // namespace tapeline::gpu::cupti
