#include "core/tape.h"

#include <cerrno>
#include <cstring>

#include "core/clock.h"
#include "core/os.h"

namespace tapeline {
namespace {

template <class Header>
std::string_view bytes_of(const Header& header) {
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

// The recorder runs between a program's system call and its look at errno.
struct KeepErrno {
  const int saved = errno;
  ~KeepErrno() { errno = saved; }
};

}  // namespace

Tape::Tape(std::string path, std::string leader, void (*on_end)(const Tape*))
    : path_(std::move(path)), leader_(std::move(leader)), on_end_(on_end) {}

Tape::~Tape() { close(FileState::kStopped); }

int Tape::create() {
  const os::File file(path_, os::File::Mode::kCreate);
  if (file.error()) return file.error();
  file.lock();
  identity_ = file.identity();
  on_network_ = file.on_network();
  size_ = os::page_bytes();

  FileHeader header{};
  std::memcpy(header.magic, kFileMagic, sizeof header.magic);
  header.version = kFormatVersion;
  header.header_bytes = size_;
  header.calibration = calibration_anchor();
  header.start = take_anchor();
  void* mapping;
  if (const int error = file.extend(0, size_, bytes_of(header), &mapping)) return error;
  header_ = static_cast<FileHeader*>(mapping);
  return 0;
}

ChunkHeader* Tape::add_chunk(ChunkKind kind, uint32_t lane, size_t bytes) {
  const KeepErrno keep;
  const std::lock_guard lock(mutex_);
  if (!header_) return nullptr;

  int error = 0;
  if (!leader_has_stopped()) {
    const size_t page = os::page_bytes();
    ChunkHeader chunk{};
    chunk.magic = kChunkMagic;
    chunk.kind = kind;
    chunk.bytes = (bytes + page - 1) / page * page;
    chunk.lane = lane;

    const os::File file(path_, os::File::Mode::kUpdate);
    void* mapping = nullptr;
    error = file.error();
    if (!error && file.identity() != identity_) error = ENOENT;
    if (!error) error = file.extend(size_, chunk.bytes, bytes_of(chunk), &mapping);
    if (!error) {
      header_->file_bytes = size_ += chunk.bytes;
      return static_cast<ChunkHeader*>(mapping);
    }
  }
  close_locked(error ? FileState::kFailed : FileState::kStopped, error);
  on_end_(this);
  return nullptr;
}

bool Tape::leader_has_stopped() const {
  if (leader_.empty()) return false;
  FileHeader header{};
  os::File(leader_, os::File::Mode::kRead).read(&header, sizeof header);
  return header.state == FileState::kStopped;
}

void Tape::close(FileState state) {
  const std::lock_guard lock(mutex_);
  if (header_) close_locked(state, 0);
}

void Tape::close_locked(FileState state, int error) {
  header_->error = error_ = error;
  header_->end = take_anchor();
  __atomic_store(&header_->state, &state, __ATOMIC_RELEASE);
  os::unmap(header_, header_->header_bytes);
  header_ = nullptr;
}

void Tape::count(Loss loss) {
  const std::lock_guard lock(mutex_);
  if (header_) ++header_->losses[static_cast<size_t>(loss)];
}

void Tape::sync_if_due() {
  if (!on_network_) return;
  const int64_t time = os::monotonic_ns();
  int64_t due = next_sync_ns_.load(std::memory_order_relaxed);
  if (time < due || !next_sync_ns_.compare_exchange_strong(due, time + 1'000'000'000)) return;
  const KeepErrno keep;
  os::File(path_, os::File::Mode::kUpdate).sync();
}

int Tape::error() {
  const std::lock_guard lock(mutex_);
  return error_;
}

}  // namespace tapeline
