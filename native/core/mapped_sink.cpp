#include <cerrno>

#include "core/sink.h"

namespace tapeline {
namespace {

class MappedSink final : public Sink {
 public:
  MappedSink(const std::string& path, Header& header, Room& room)
      : path_(path), header_(header), room_(room) {}

  int create() override {
    guard_mappings();
    const int error = os::with_descriptors([&] {
      if (const int error = room_.enter()) return error;
      const os::File file(path_, os::File::Mode::kCreate);
      if (file.error()) return file.error();
      file.try_lock();
      inode_ = os::status_of(path_).inode;
      const int error = header_.write_page(file);
      return error ? error : header_.map(file);
    });
    // The mapping keeps the lock, except on overlayfs, where it is of the file beneath.
    if (!error && os::File(path_, os::File::Mode::kRead).try_lock() == EWOULDBLOCK) {
      header_.change([](FileHeader& header) { header.flags |= kIsLocked; });
    }
    return error;
  }

  int open(const std::shared_ptr<Chunk>& chunk, const ChunkRequest& request) override {
    return with_file([&](const os::File& file) {
      if (const int error = room_.place(file, *chunk, request)) return error;
      const int error =
          chunk->memory.map(file, chunk->offset, chunk->head.bytes, header_.lost_flag());
      if (!error) room_.hand_out(chunk);
      return error;
    });
  }

  void release(Chunk& chunk) override { chunk.memory.reset(), chunk.is_released = true; }
  uint64_t waiting_bytes() const override { return 0; }

  int tend(bool) override {
    if (!room_.wants_tending()) return check_file();
    return with_file([&](const os::File& file) { return room_.tend(file); });
  }

  void let_go() override {}

  int finish(const Ending& ending) override {
    const int error = check_file();
    room_.leave();
    header_.change(ending);
    return error;
  }

 private:
  int check_file() {
    const uint64_t least_bytes = room_.file_bytes();
    const os::Status status = os::status_of(path_);
    if (status.error) return status.error;
    if (status.inode != inode_ || status.bytes < least_bytes) header_.lost_flag() = true;
    return header_.is_lost() ? ESTALE : 0;
  }

  template <class Work>
  int with_file(Work work) {
    return os::with_descriptors([&] {
      const os::File file(path_, os::File::Mode::kUpdate);
      const int error = file.error() ? file.error() : check_file();
      return error ? error : work(file);
    });
  }

  const std::string path_;
  Header& header_;
  Room& room_;
  uint64_t inode_ = 0;
};

}  // namespace

std::unique_ptr<Sink> mapped_sink(const std::string& path, Header& header, Room& room) {
  return std::make_unique<MappedSink>(path, header, room);
}

}  // namespace tapeline
