#include "kernel/thread_files.h"

#include <sys/syscall.h>

#include <utility>

#include "core/os.h"
#include "kernel/text.h"

namespace tapeline::kernel {
namespace {

// The name before these fields can hold anything.
std::string_view fields_after_name(std::string_view status) {
  const size_t name_end = status.rfind(')');
  return name_end == status.npos ? "" : status.substr(name_end + 1);
}

std::optional<SystemCall> parse_call(std::string_view text) {
  const auto number = take_number<long>(text);
  if (!number) return std::nullopt;
  SystemCall call{*number, {}};
  if (call.number == SystemCall::kNone) return call;
  for (uint64_t& argument : call.arguments) {
    const auto value = take_number(text, 16);
    if (!value) return std::nullopt;
    argument = *value;
  }
  return call;
}

}  // namespace

void ThreadFiles::keep_open() {
  is_kept_open_ = true;
  syscall_.emplace(path("syscall"), os::File::Mode::kRead);
  schedstat_.emplace(path("schedstat"), os::File::Mode::kRead);
}

void ThreadFiles::close() {
  is_kept_open_ = false;
  syscall_.reset();
  schedstat_.reset();
}

ThreadState ThreadFiles::state() const {
  char buffer[256];
  const std::string_view text = read("syscall", buffer, syscall_);
  if (text.empty()) return {!pid_ && os::thread_is_runnable(tid_), std::nullopt};
  return {text.starts_with("running"), parse_call(text)};
}

std::optional<int64_t> ThreadFiles::queued_ns() const {
  char buffer[96];
  std::string_view text = read("schedstat", buffer, schedstat_);
  skip_words(text, 1);
  const auto queued_ns = take_number<int64_t>(text), turns = take_number<int64_t>(text);
  // A kernel that keeps no such account prints zeros.
  return turns.value_or(0) ? queued_ns : std::nullopt;
}

bool ThreadFiles::is_uninterruptible() const {
  char buffer[256];
  return fields_after_name(read("stat", buffer)).starts_with(" D");
}

bool ThreadFiles::has_had_major_faults() {
  char buffer[512];
  std::string_view fields = fields_after_name(read("stat", buffer));
  skip_words(fields, 9);
  const auto before = std::exchange(major_faults_, take_number(fields));
  return before && major_faults_ > before;
}

std::string ThreadFiles::kernel_function() const {
  char buffer[128];
  const std::string_view name = read("wchan", buffer);
  return std::string(name == "0" ? "" : name);
}

std::string ThreadFiles::path(std::string_view name) const {
  const std::string process = pid_ ? std::to_string(pid_) : "self";
  return ("/proc/" + process + "/task/" + std::to_string(tid_) + "/").append(name);
}

bool ThreadFiles::read_memory(void* into, const void* from, size_t bytes) const {
  return pid_ ? os::read_memory_of(pid_, into, from, bytes) : os::read_memory(into, from, bytes);
}

std::string_view ThreadFiles::read(const char* name, std::span<char> into,
                                   const std::optional<os::File>& kept) const {
  const auto from = [&](const os::File& file) {
    return std::string_view(into.data(), file.error() ? 0 : file.read(into.data(), into.size()));
  };
  return kept ? from(*kept) : from(os::File(path(name), os::File::Mode::kRead));
}

bool shows_system_calls() {
  const auto call = ThreadFiles(os::thread_id()).state().blocked_in;
  return call && call->number == SYS_pread64;
}

}  // namespace tapeline::kernel
