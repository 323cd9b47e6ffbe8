#include "core/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <vector>

namespace tapeline::os {
namespace {

constexpr uint32_t kTmpfs = 0x01021994, kRamfs = 0x858458f6;

std::atomic<uint64_t> writes{0};

int open_flags(File::Mode mode) {
  switch (mode) {
    case File::Mode::kCreate:
      return O_RDWR | O_CREAT | O_EXCL;
    case File::Mode::kUpdate:
      return O_RDWR | O_NOFOLLOW;
    case File::Mode::kUpdateOrCreate:
      return O_RDWR | O_NOFOLLOW | O_CREAT;
    default:
      return O_RDONLY | O_NONBLOCK;
  }
}

}  // namespace

File::File(const std::string& path, Mode mode)
    : descriptor_(open(path.c_str(), open_flags(mode) | O_CLOEXEC, 0600)),
      error_(descriptor_ < 0 ? errno : 0) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

uint64_t File::size() const {
  struct stat status;
  return fstat(descriptor_, &status) == 0 ? status.st_size : 0;
}

uint64_t File::free_bytes() const {
  struct statfs status;
  if (fstatfs(descriptor_, &status) != 0 || !status.f_blocks) return ~uint64_t{0};
  return uint64_t{status.f_bavail} * (status.f_frsize ? status.f_frsize : status.f_bsize);
}

bool File::is_in_memory() const {
  struct statfs status;
  return fstatfs(descriptor_, &status) == 0 && (status.f_type == kTmpfs || status.f_type == kRamfs);
}

int File::try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno; }

void File::unlock() const { flock(descriptor_, LOCK_UN); }

int File::write(std::initializer_list<std::string_view> parts, uint64_t offset,
                size_t least_bytes) const {
  static char zeros[16 << 10];
  std::vector<iovec> pieces;
  size_t bytes = 0;
  const auto add = [&](const char* data, size_t size) {
    if (size) pieces.push_back({const_cast<char*>(data), size});
    bytes += size;
  };
  for (const std::string_view part : parts) add(part.data(), part.size());
  while (bytes < least_bytes) add(zeros, std::min(sizeof zeros, least_bytes - bytes));

  // Writing past the limit raises SIGXFSZ, which would end the program.
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) return EFBIG;
  for (size_t next = 0; next < pieces.size();) {
    const int count = std::min<size_t>(pieces.size() - next, 256);
    ssize_t written = pwritev(descriptor_, &pieces[next], count, offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written ? errno : EIO;
    offset += written;
    for (; next < pieces.size() && size_t(written) >= pieces[next].iov_len; ++next) {
      written -= pieces[next].iov_len;
    }
    if (written) {
      pieces[next].iov_base = static_cast<char*>(pieces[next].iov_base) + written;
      pieces[next].iov_len -= written;
    }
  }
  ++writes;
  return 0;
}

size_t File::read(void* into, size_t bytes, uint64_t offset) const {
  return std::max<ssize_t>(pread(descriptor_, into, bytes, offset), 0);
}

int File::sync() const { return fdatasync(descriptor_) == 0 || errno == EINVAL ? 0 : errno; }

uint64_t writes_done() { return writes; }

Status status_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return {errno, 0, 0};
  return {0, status.st_ino, static_cast<uint64_t>(status.st_size)};
}

uint64_t version_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return 0;
  const uint64_t written_ns = status.st_mtim.tv_sec * 1'000'000'000ULL + status.st_mtim.tv_nsec;
  return written_ns + (status.st_ino << 32) + status.st_size;
}

std::optional<std::string> read_regular_file(const std::string& path, size_t most_bytes) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  if (static_cast<size_t>(status.st_size) > most_bytes) return std::nullopt;
  std::string text(status.st_size, '\0');
  if (File(path, File::Mode::kRead).read(text.data(), text.size()) != text.size()) {
    return std::nullopt;
  }
  return text;
}

std::string read_generated_file(const std::string& path) {
  const File file(path, File::Mode::kRead);
  std::string text;
  char piece[4096];
  while (const size_t bytes = file.error() ? 0 : file.read(piece, sizeof piece, text.size())) {
    text.append(piece, bytes);
  }
  return text;
}

void remove(const std::string& path) { unlink(path.c_str()); }

size_t count_files(const std::string& folder, std::string_view suffix) {
  DIR* entries = opendir(folder.c_str());
  if (!entries) return 0;
  size_t count = 0;
  while (const dirent* entry = readdir(entries)) {
    count += *entry->d_name != '.' && std::string_view(entry->d_name).ends_with(suffix);
  }
  closedir(entries);
  return count;
}

bool is_local(const std::string& path) {
  // ext2 to ext4, XFS, Btrfs, tmpfs, ramfs, overlayfs, ZFS, F2FS and bcachefs.
  static constexpr uint32_t kTypes[] = {0xef53,     0x58465342, 0x9123683e, kTmpfs,    kRamfs,
                                        0x794c7630, 0x2fc12fc1, 0xf2f52010, 0xca451a4e};
  struct statfs status;
  return statfs(path.c_str(), &status) == 0 &&
         std::ranges::count(kTypes, static_cast<uint32_t>(status.f_type));
}

}  // namespace tapeline::os
