#include <cerrno>
#include <list>
#include <utility>

#include "core/sink.h"

namespace tapeline {
namespace {

class CopyingSink final : public Sink {
 public:
  CopyingSink(const std::string& path, Header& header, Room& room)
      : path_(path), header_(header), room_(room) {}

  int create() override {
    header_.change([](FileHeader& header) { header.flags |= kIsCopied; });
    return 0;
  }

  int open(const std::shared_ptr<Chunk>& chunk, const ChunkRequest& request) override {
    if (const int error = chunk->memory.allocate(request.wanted)) return error;
    chunk->head.bytes = request.wanted;
    chunk->awaits_copying = true;
    *chunk->head_in_memory() = chunk->head;
    room_.hand_out(chunk);
    const std::lock_guard lock(mutex_);
    opened_.push_back({chunk});
    return 0;
  }

  void release(Chunk& chunk) override {
    waiting_bytes_ += chunk.head.bytes;
    chunk.is_released = true;
  }

  uint64_t waiting_bytes() const override { return waiting_bytes_; }

  int tend(bool may_hold_file) override {
    int error = copy_all();
    if (!error) error = room_.tend(*file_);
    if (!error) error = header_.save(*file_);
    if (!error && os::monotonic_ns() >= next_sync_ns_) {
      // Other hosts see only what the server has, and a full disk shows no sooner.
      error = os::status_of(path_).error;
      if (!error) error = file_->sync();
      next_sync_ns_ = os::monotonic_ns() + 1'000'000'000;
    }
    if (!may_hold_file) let_go();
    return error;
  }

  void let_go() override { file_.reset(); }

  int finish(const Ending& ending) override {
    const int error = ending.state == FileState::kFailed ? 0 : copy_all();
    room_.leave();
    header_.change(error && error != ENOBUFS ? Ending{FileState::kFailed, error, ending.time}
                   : error                   ? Ending{FileState::kFull, 0, ending.time}
                                             : ending);
    const bool is_saved = !open_file() && !header_.save(*file_) && !file_->sync();
    let_go();
    return error ? error : is_saved ? 0 : EIO;
  }

 private:
  struct Source {
    std::shared_ptr<Chunk> chunk;
    size_t copied = 0;           // bytes of records
    std::string as_copied = {};  // with its header, if it changes in place
  };

  // A chunk at one moment.
  struct Reading {
    Source& source;
    bool is_final;
    std::string_view records;
    std::string whole;  // if it changes in place
  };

  int open_file() {
    if (file_) return 0;
    const bool is_new = !std::exchange(is_made_, true);
    int error = is_new ? room_.enter() : 0;
    if (!error) {
      error =
          file_.emplace(path_, is_new ? os::File::Mode::kCreate : os::File::Mode::kUpdate).error();
    }
    if (!error && is_new) error = header_.write_page(*file_);
    if (error) let_go();
    return error;
  }

  // Whenever the process dies, a span is in the file as open or as finished, and a record's notes
  // are there before it. So they are read in one order, and written in the opposite one.
  int copy_all() {
    if (const int error = open_file()) return error;
    std::vector<Reading> readings[3];
    read(readings[2], [](ChunkKind kind) { return kind == ChunkKind::kOpenSpans; });
    read(readings[1],
         [](ChunkKind kind) { return kind != ChunkKind::kOpenSpans && kind != ChunkKind::kNotes; });
    read(readings[0], [](ChunkKind kind) { return kind == ChunkKind::kNotes; });
    if (header_.is_lost(&*file_)) return ESTALE;

    int error = 0;
    for (std::vector<Reading>& group : readings) {
      for (auto reading = group.begin(); !error && reading != group.end(); ++reading) {
        error = write(*reading);
      }
    }
    sources_.remove_if([](const Source& source) { return !source.chunk->awaits_copying; });
    return error;
  }

  template <class IsChosen>
  void read(std::vector<Reading>& readings, IsChosen is_chosen) {
    {
      const std::lock_guard lock(mutex_);
      sources_.splice(sources_.end(), opened_);
    }
    for (Source& source : sources_) {
      const Chunk& chunk = *source.chunk;
      if (!is_chosen(chunk.head.kind)) continue;
      readings.push_back({source, chunk.is_released, chunk.records(),
                          chunk.updates == Updates::kInPlace ? chunk.copy() : ""});
    }
  }

  int write(Reading& reading) {
    Chunk& chunk = *reading.source.chunk;
    int error = chunk.is_dropped ? 0 : write_changes(reading);
    if (error == ENOBUFS && chunk.head.lane == kLastingLane) {
      header_.count(Loss::kNoRoomInRing);
      chunk.is_dropped = true;
      error = 0;
    }
    if (!error && reading.is_final) {
      chunk.awaits_copying = false;
      chunk.memory.reset();
      waiting_bytes_ -= chunk.head.bytes;
    }
    return error;
  }

  int write_changes(Reading& reading) {
    Source& source = reading.source;
    Chunk& chunk = *source.chunk;
    ChunkHeader head = chunk.head;
    std::string_view news = reading.records.substr(source.copied);
    head.used = reading.records.size();
    if (chunk.updates == Updates::kInPlace) {
      if (reading.whole == source.as_copied) return 0;
      source.as_copied = std::move(reading.whole);
      std::memcpy(&head, source.as_copied.data(), sizeof head);
      news = std::string_view(source.as_copied).substr(sizeof head);
      head.used = news.size();
    } else if (reading.is_final) {
      head.first_tick = chunk.head_in_memory()->first_tick;
      head.last_tick = chunk.head_in_memory()->last_tick;
    } else if (news.empty() && chunk.offset) {
      return 0;
    }
    const int error =
        chunk.offset ? file_->write({news}, chunk.offset + sizeof head + head.used - news.size())
                     : room_.place(*file_, chunk, {head.bytes, head.bytes, news});
    if (error || chunk.is_dropped) return error;
    source.copied = reading.records.size();
    return file_->write({os::bytes_of(head)}, chunk.offset);
  }

  const std::string path_;
  Header& header_;
  Room& room_;
  std::atomic<uint64_t> waiting_bytes_{0};

  std::mutex mutex_;  // never held while the file is touched
  std::list<Source> opened_;

  // The keeper's.
  std::list<Source> sources_;
  std::optional<os::File> file_;
  bool is_made_ = false;
  int64_t next_sync_ns_ = 0;
};

}  // namespace

std::unique_ptr<Sink> copying_sink(const std::string& path, Header& header, Room& room) {
  return std::make_unique<CopyingSink>(path, header, room);
}

}  // namespace tapeline
