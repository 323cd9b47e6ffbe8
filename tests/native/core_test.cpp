// The core on its own, for the sanitizers: `make test-native`.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "core/hash.h"
#include "core/recorder.h"

using namespace tapeline;

#define CHECK(condition)                                                         \
  if (!(condition)) {                                                            \
    std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
    std::exit(1);                                                                \
  }

namespace {

std::string folder;
bool is_remote = false;

std::string start(TapeOptions options = {}) {
  static int files = 0;
  options.path = folder + "/" + std::to_string(files++) + ".tapeline";
  options.ledger = folder + "/host.tapeline-job";
  options.is_remote = is_remote;
  CHECK(start_recording(options) == 0);
  return options.path;
}

FileHeader header_of(const std::string& path) {
  FileHeader header{};
  os::File(path, os::File::Mode::kRead).read(&header, sizeof header);
  return header;
}

template <class Record>
std::vector<Record> read(const std::string& path, ChunkKind kind) {
  const std::string file = *os::read_regular_file(path, 1 << 30);
  const FileHeader header = header_of(path);
  std::vector<Record> records;
  ChunkHeader chunk;
  for (size_t offset = header.header_bytes; offset < file.size(); offset += chunk.bytes) {
    std::memcpy(&chunk, &file[offset], sizeof chunk);
    CHECK(chunk.magic == kChunkMagic);
    if (chunk.lane == kRestatedLane && chunk.latest != header.horizon) continue;
    for (size_t at = 0; chunk.kind == kind && at < chunk.used; at += sizeof(Record)) {
      std::memcpy(&records.emplace_back(), &file[offset + sizeof chunk + at], sizeof(Record));
    }
  }
  return records;
}

std::vector<SpanRecord> finished(const std::string& path) {
  return read<SpanRecord>(path, ChunkKind::kSpans);
}

size_t still_open(const std::string& path) {
  size_t count = 0;
  for (const OpenSpanRecord& slot : read<OpenSpanRecord>(path, ChunkKind::kOpenSpans)) {
    count += slot.start && !slot.ended;
  }
  return count;
}

SpanHandle begin(Id label, const Placement& placement = {}) {
  Lane* lane = current_lane();
  return lane ? handle_of(*lane, lane->begin(label, placement)) : SpanHandle{};
}

Tick covered(const SpanRecord& span) { return span.flags_and_covered << 8 >> 8; }
bool overlaps(const SpanRecord& span) {
  return span.flags_and_covered >> kSpanFlagShift & kOverlaps;
}

void children_cover_their_parent() {
  const std::string path = start();
  const SpanHandle outer = begin(1);
  end_span(begin(2));
  end_span(begin(3));
  end_span(outer);
  stop_recording(FileState::kStopped);
  const auto spans = finished(path);
  CHECK(spans.size() == 3 && spans[2].label == 1 && spans[2].parent_start == 0);
  CHECK(spans[0].parent_start == spans[2].start && spans[1].parent_start == spans[2].start);
  CHECK(covered(spans[2]) == spans[0].duration + spans[1].duration);
  CHECK(!overlaps(spans[2]) && still_open(path) == 0);
}

void spans_can_end_out_of_order() {
  const std::string path = start();
  const SpanHandle root = begin(1), first = begin(2), second = begin(3);
  end_span(first);
  end_span(second);
  end_span(root);
  stop_recording(FileState::kStopped);
  const auto spans = finished(path);
  CHECK(overlaps(spans[0]) && !overlaps(spans[1]) && !overlaps(spans[2]));
  CHECK(covered(spans[2]) == spans[1].start + spans[1].duration - spans[0].start);
}

void threads_lose_nothing() {
  constexpr int kThreads = 4, kSpans = 20'000;
  const std::string path = start();
  std::vector<std::thread> threads;
  for (Id label = 1; label <= kThreads; ++label) {
    threads.emplace_back([label] {
      for (int count = 0; count < kSpans; ++count) end_span(begin(label));
    });
  }
  for (std::thread& thread : threads) thread.join();
  stop_recording(FileState::kStopped);
  std::map<Id, int> counts;
  for (const SpanRecord& span : finished(path)) ++counts[span.label];
  for (Id label = 1; label <= kThreads; ++label) CHECK(counts[label] == kSpans);
}

void a_full_chunk_states_its_range_of_time() {
  const std::string path = start();
  const SpanHandle outer = begin(1);
  for (int count = 0; count < 5000; ++count) {
    end_span(begin(2));
    if (count == 2500) end_span(outer);
  }
  stop_recording(FileState::kStopped);
  const std::string file = *os::read_regular_file(path, 1 << 30);
  size_t stated = 0, unstated = 0;
  ChunkHeader chunk;
  for (size_t at = header_of(path).header_bytes; at < file.size(); at += chunk.bytes) {
    std::memcpy(&chunk, &file[at], sizeof chunk);
    if (chunk.kind != ChunkKind::kSpans) continue;
    std::vector<SpanRecord> spans(chunk.used / sizeof(SpanRecord));
    std::memcpy(spans.data(), &file[at + sizeof chunk], chunk.used);
    Tick first = ~Tick{0};
    for (const SpanRecord& span : spans) first = std::min(first, Tick{span.start});
    ++(chunk.last_tick ? stated : unstated);
    CHECK(!chunk.last_tick || chunk.first_tick == first);
    CHECK(!chunk.last_tick || chunk.last_tick == spans.back().start + spans.back().duration);
  }
  CHECK(stated > 2 && unstated == 1);
}

void spans_end_on_other_threads_while_theirs_goes_on() {
  const std::string path = start();
  for (int count = 0; count < 200; ++count) {
    std::thread other(end_span, begin(1, {.detached = count % 2 == 0}));
    for (int busy = 0; busy < 20; ++busy) end_span(begin(2));
    other.join();
  }
  end_span(begin(2));
  stop_recording(FileState::kStopped);
  CHECK(finished(path).size() == 200 * 21 + 1 && still_open(path) == 0);
}

void recordings_come_and_go_under_busy_threads() {
  std::atomic<bool> done{false};
  std::mutex mutex;
  SpanHandle handed_over;
  const auto work = [&] {
    while (!done) {
      SpanHandle mine = begin(1);
      {
        const std::lock_guard lock(mutex);
        std::swap(mine, handed_over);
      }
      end_span(mine);
    }
  };
  std::thread first(work), second(work);
  size_t spans = 0;
  for (int cycle = 0; cycle < 100; ++cycle) {
    const std::string path = start();
    usleep(2000);
    CHECK(stop_recording(FileState::kStopped) == 0);
    spans += finished(path).size();
  }
  done = true;
  first.join();
  second.join();
  CHECK(spans > 0);
}

void a_killed_child_keeps_its_spans_and_leaves_its_parents_alone() {
  const std::string parent = start(), child = folder + "/child";
  const SpanHandle outer = begin(1);
  current_tape()->stop_keeper();
  if (fork() == 0) {
    end_span(outer);
    CHECK(!is_recording() && start_recording({.path = child, .leader = parent}) == 0);
    begin(2);
    for (int count = 0; count < 5000; ++count) end_span(begin(3));
    raise(SIGKILL);
  }
  int status;
  wait(&status);
  stop_recording(FileState::kStopped);
  CHECK(WIFSIGNALED(status) && finished(child).size() == 5000 && still_open(child) == 1);
  CHECK(finished(parent).empty() && still_open(parent) == 1);
}

void a_file_that_cannot_grow_ends_the_recording() {
  rlimit before;
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{100 << 10, before.rlim_max};
  const std::string path = start();
  setrlimit(RLIMIT_FSIZE, &small);
  for (int count = 0; count < 10'000; ++count) end_span(begin(1));
  current_tape()->flush();
  setrlimit(RLIMIT_FSIZE, &before);
  CHECK(!is_recording() && stop_recording(FileState::kStopped) == EFBIG);
  CHECK(!finished(path).empty() && still_open(path) == 0);
}

void pauses_come_and_go_under_busy_threads() {
  const std::string path = start({.path = "", .limit = Limit::kRing, .limit_bytes = 4 << 20});
  std::atomic<bool> done{false};
  const auto work = [&] {
    while (!done) end_span(begin(1));
  };
  std::thread first(work), second(work);
  for (int cycle = 0; cycle < 100; ++cycle) {
    pause_recording();
    current_tape()->flush();
    CHECK(!is_recording() && header_of(path).is_paused && resume_recording());
    usleep(2000);
  }
  done = true;
  first.join();
  second.join();
  CHECK(stop_recording(FileState::kStopped) == 0 && !finished(path).empty());
}

Id new_label(const std::string& name) {
  return current_lane()->define_label(mix(0, name), LabelKind::kUser, name);
}

void a_ring_gives_every_name_its_own_id_even_after_the_last_id() {
  constexpr uint64_t kBytes = 1'000'000;
  constexpr int kSpans = 60'000;
  const std::string path =
      start({.path = "", .limit = Limit::kRing, .limit_bytes = kBytes, .first_id = Id(-kSpans)});
  // An id that comes round again, as that of a span that has been open since the start does.
  const Id first_label = 5;
  current_lane()->note(NoteKind::kLabel, {first_label, 0}, {"outer", "", "", ""});
  const SpanHandle outer = begin(first_label);
  const auto work = [&](std::string prefix) {
    for (int count = 0; count < kSpans / 2 + 100; ++count) {
      end_span(begin(new_label(prefix + std::to_string(count))));
      // Real ids come round after 32 GB of notes, and a remote file is never that far behind.
      if (count == kSpans / 4) current_tape()->flush();
    }
  };
  std::thread other(work, "other ");
  work("main ");
  other.join();
  end_span(outer);
  stop_recording(FileState::kStopped);

  const FileHeader header = header_of(path);
  CHECK(header.horizon && std::filesystem::file_size(path) <= kBytes);
  std::map<Id, std::set<std::string_view>> definitions;
  const std::vector<char> notes = read<char>(path, ChunkKind::kNotes);
  std::string_view rest(notes.data(), notes.size());
  while (const NoteView note = NoteView::take_from(rest)) {
    if (note.kind() == NoteKind::kLabel) definitions[note.number(0)].insert(note.bytes);
  }
  size_t kept = 0, wrapped = 0;
  for (const SpanRecord& span : finished(path)) {
    if (span.start + span.duration < header.horizon) continue;
    CHECK(definitions[Id{span.label}].size() == 1);
    ++kept;
    wrapped += span.label < 1000;
  }
  CHECK(kept > 3000 && wrapped > 100);
}

// The sections of the bundles in a lane, by their `latest`.
std::multimap<Tick, std::pair<ChunkKind, std::string>> sections_of(const std::string& path,
                                                                   uint32_t lane) {
  const std::string file = *os::read_regular_file(path, 1 << 30);
  std::multimap<Tick, std::pair<ChunkKind, std::string>> found;
  ChunkHeader chunk, section;
  for (size_t offset = header_of(path).header_bytes; offset < file.size(); offset += chunk.bytes) {
    std::memcpy(&chunk, &file[offset], sizeof chunk);
    if (chunk.kind != ChunkKind::kBundle || chunk.lane != lane) continue;
    for (size_t at = offset + sizeof chunk; at < offset + sizeof chunk + chunk.used;
         at += section.bytes) {
      std::memcpy(&section, &file[at], sizeof section);
      found.insert({chunk.latest, {section.kind, file.substr(at + sizeof section, section.used)}});
    }
  }
  return found;
}

void a_ring_keeps_its_steps_while_other_threads_record() {
  constexpr uint32_t kSteps = 12'000, kStall = 100;
  const std::string path = start({.path = "", .limit = Limit::kRing, .limit_bytes = 1'000'000});
  std::atomic<uint32_t> step{0};
  std::thread other([&] {
    const SpanHandle outer = begin(new_label("outer"));
    for (uint32_t seen = 0; seen < kSteps; std::this_thread::yield()) {
      if (std::exchange(seen, step) != seen) end_span(begin(new_label("other")));
    }
    end_span(outer);
  });
  for (; step < kSteps; ++step) {
    const SpanHandle span = begin(new_label("step " + std::to_string(step)));
    if (step == kStall) usleep(1'000'000);
    end_span(span);
    Lane& lane = *current_lane();
    lane.point(lane.define_label(1, LabelKind::kStepCount, "declared 0"), 0, step + 1);
    if (step % 1000 == 0) current_tape()->flush();
  }
  other.join();
  CHECK(stop_recording(FileState::kStopped) == 0 && std::filesystem::file_size(path) <= 1'000'000);

  std::map<uint32_t, uint64_t> counts;  // by the first step of each row
  Tick stalled = 0;
  for (const uint32_t lane : {kRowsLane, kRestatedLane}) {
    for (const auto& [latest, section] : sections_of(path, lane)) {
      const auto& [kind, records] = section;
      if (kind == ChunkKind::kSteps) {
        each_record<StepRecord>(records, [&](StepRecord row) { CHECK(!counts[row.number]++); });
      } else if (kind == ChunkKind::kStepRanges) {
        each_record<StepRangeRecord>(records,
                                     [&](auto row) { counts[row.all.number] += row.count; });
      } else {
        each_note(records, [&](NoteView note) {
          if (note.kind() == NoteKind::kSlowStep && note.number(2) == kStall)
            stalled = note.number(0);
        });
      }
    }
  }
  uint64_t next = 0;
  for (const auto& [first, count] : counts) CHECK(first == std::exchange(next, next + count));
  CHECK(next > kSteps / 2 && counts.size() < next && stalled);

  std::set<std::string> names;
  for (const auto& [bundle, section] : sections_of(path, kSlowStepLane)) {
    if (bundle != stalled || section.first != ChunkKind::kNotes) continue;
    each_note(section.second, [&](NoteView note) { names.emplace(note.first_text()); });
  }
  CHECK(names.contains("step 100") && names.contains("outer") && !names.contains("step 101"));
}

void a_file_that_someone_else_writes_ends_the_recording() {
  for (const size_t noise_bytes : {0, 1 << 20}) {
    const std::string path = start();
    const SpanHandle outer = begin(1), inner = begin(2);
    current_tape()->flush();
    CHECK(truncate(path.c_str(), 0) == 0);
    CHECK(!os::File(path, os::File::Mode::kUpdate).write({std::string(noise_bytes, '\xa5')}, 0));
    end_span(inner);
    while (is_recording()) end_span(begin(3));
    end_span(outer);
    CHECK(stop_recording(FileState::kStopped) == ESTALE);
    CHECK(std::filesystem::file_size(path) == noise_bytes);
    CHECK(!noise_bytes || header_of(path).version == 0xa5a5a5a5);
  }
}

void the_cache_forgets_but_never_lies() {
  InternCache cache;
  constexpr Id kCount = 400'000;
  for (Id id = 1; id <= kCount; ++id) cache.insert(mix(0, std::to_string(id)), id);
  Id remembered = 0;
  for (Id id = 1; id <= kCount; ++id) {
    const Id found = cache.find(mix(0, std::to_string(id)));
    CHECK(found == id || found == 0);
    remembered += found != 0;
  }
  CHECK(remembered > 0 && remembered < kCount / 2);
}

}  // namespace

int main() {
  folder = std::filesystem::temp_directory_path() / "tapeline-core-XXXXXX";
  CHECK(mkdtemp(folder.data()));
  const auto tests = {children_cover_their_parent,
                      spans_can_end_out_of_order,
                      threads_lose_nothing,
                      a_full_chunk_states_its_range_of_time,
                      spans_end_on_other_threads_while_theirs_goes_on,
                      recordings_come_and_go_under_busy_threads,
                      a_file_that_cannot_grow_ends_the_recording,
                      pauses_come_and_go_under_busy_threads,
                      a_ring_gives_every_name_its_own_id_even_after_the_last_id,
                      a_ring_keeps_its_steps_while_other_threads_record,
                      a_file_that_someone_else_writes_ends_the_recording};
  const auto once = {a_killed_child_keeps_its_spans_and_leaves_its_parents_alone,
                     the_cache_forgets_but_never_lies};
  for (const auto test : once) test();
  for (const bool remote : {false, true}) {
    is_remote = remote;
    for (const auto test : tests) test();
  }
  std::filesystem::remove_all(folder);
  std::printf("%zu passed, 0 failed\n", once.size() + 2 * tests.size());
}
