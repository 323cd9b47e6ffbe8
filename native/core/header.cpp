#include "core/header.h"

#include <cerrno>
#include <cstring>

namespace tapeline {

FileHeader Header::get() {
  const std::lock_guard lock(mutex_);
  return value_;
}

int Header::write_page(const os::File& file) {
  saved_ = get();
  return file.write({os::bytes_of(saved_)}, 0, saved_.header_bytes);
}

int Header::map(const os::File& file) {
  const std::lock_guard lock(mutex_);
  const int error = mapping_.map(file, 0, value_.header_bytes, is_lost_);
  error ? mapping_.reset() : publish();
  return error;
}

int Header::save(const os::File& file) {
  const FileHeader value = get();
  if (is_lost_) return ESTALE;
  if (mapping_.data() || os::bytes_of(value) == os::bytes_of(saved_)) return 0;
  saved_ = value;
  return file.write({os::bytes_of(value)}, 0);
}

bool Header::is_lost(const os::File* file) {
  if (file) {
    FileHeader found{};
    file->read(&found, sizeof found);
    if (os::bytes_of(found) != os::bytes_of(saved_)) is_lost_ = true;
  }
  const std::lock_guard lock(mutex_);
  check_mapping();
  return is_lost_;
}

void Header::check_mapping() {
  if (mapping_.data() && std::memcmp(mapping_.data(), &value_, sizeof value_)) is_lost_ = true;
}

void Header::publish() {
  if (mapping_.data() && !is_lost_) std::memcpy(mapping_.data(), &value_, sizeof value_);
}

}  // namespace tapeline
