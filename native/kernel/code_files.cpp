#include "kernel/code_files.h"

#include "core/os.h"
#include "kernel/text.h"

namespace tapeline::kernel {

const std::string* CodeFiles::file_at(const void* code) {
  const auto address = reinterpret_cast<uintptr_t>(code);
  const std::string* file = find(address);
  if (!file && os::monotonic_ns() >= next_reading_ns_) {
    const int64_t cpu_before = os::thread_cpu_ns(os::thread_id());
    read_mappings();
    // A process can have tens of thousands, and an address that was read as it changed is in none.
    const int64_t cost_ns = os::thread_cpu_ns(os::thread_id()) - cpu_before;
    next_reading_ns_ = os::monotonic_ns() + 200 * cost_ns;
    file = find(address);
  }
  return file && file->starts_with('/') ? file : nullptr;
}

const std::string* CodeFiles::find(uintptr_t address) const {
  const auto found = std::ranges::upper_bound(mappings_, address, {}, &Mapping::end);
  return found != mappings_.end() && found->start <= address ? &found->file : nullptr;
}

void CodeFiles::read_mappings() {
  mappings_.clear();
  const std::string all = os::read_generated_file("/proc/self/maps");
  for (std::string_view text = all; !text.empty();) {
    std::string_view line = take_line(text), range = take_word(line);
    if (take_word(line).find('x') == line.npos) continue;
    std::string_view first = take_until(range, '-');
    const auto start = take_number(first, 16), end = take_number(range, 16);
    skip_words(line, 3);
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    if (start && end) mappings_.push_back({*start, *end, std::string(line)});
  }
}

}  // namespace tapeline::kernel
