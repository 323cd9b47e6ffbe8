#include "python/thread_names.h"

#include <mutex>
#include <unordered_map>

#include "core/os.h"

namespace tapeline {
namespace {

constexpr size_t kFewNames = 64;

struct Name {
  std::string text;
  bool is_written = false;
};

struct Names {
  std::mutex mutex;
  std::unordered_map<uint32_t, Name> of_thread;
  bool has_news = false;
  size_t after_sweep = 0;
};

Names& names() {
  // A forked child abandons its parent's, whose lock another thread may have held.
  static Names* all = (os::at_fork(nullptr, nullptr, [] { all = new Names; }), new Names);
  return *all;
}

}  // namespace

void set_thread_name(uint32_t tid, std::string name) {
  Names& all = names();
  const std::lock_guard lock(all.mutex);
  all.of_thread[tid] = {std::move(name)};
  all.has_news = true;
  if (all.of_thread.size() < 2 * all.after_sweep + kFewNames) return;
  std::erase_if(all.of_thread,
                [](const auto& entry) { return os::thread_cpu_ns(entry.first) < 0; });
  all.after_sweep = all.of_thread.size();
}

void ThreadNames::write(Lane& lane) {
  const bool is_forgotten = std::exchange(forgettings_, lane.forgettings()) != lane.forgettings();
  std::vector<std::pair<uint32_t, std::string>> due;
  {
    Names& all = names();
    const std::lock_guard lock(all.mutex);
    if (!std::exchange(all.has_news, false) && !is_forgotten) return;
    for (auto& [tid, name] : all.of_thread) {
      if (!std::exchange(name.is_written, true) || is_forgotten) due.emplace_back(tid, name.text);
    }
  }
  // Without the lock: a note may wait for the disk.
  for (const auto& [tid, text] : due) {
    lane.note(NoteKind::kThreadName, {tid}, {text.substr(0, lane.tape().longest_text())});
  }
}

}  // namespace tapeline
