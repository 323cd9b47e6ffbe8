"""A folder behind FUSE, which stands for a network filesystem.

Usage: remote_filesystem.py FOLDER MOUNT [--flush-ms N] [--read-ms N] [--direct-io] [--append-only]

A file is not opened for as long as FOLDER has one of its name with `.held` at the end.
"""

import argparse
import contextlib
import errno
import os
import time

import mfusepy


class Remote(mfusepy.Operations):
    use_ns = True

    def __init__(self, options):
        self.options = options

    def real(self, path):
        return self.options.folder + path

    def init_with_config(self, connection, config):
        config.direct_io = self.options.direct_io

    def getattr(self, path, fh=None):
        found = os.lstat(self.real(path))
        times = {f"st_{name}time": getattr(found, f"st_{name}time_ns") for name in "acm"}
        names = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")
        return times | {name: getattr(found, name) for name in names}

    def statfs(self, path):
        found = os.statvfs(self.options.folder)
        names = ("f_bavail", "f_bfree", "f_blocks", "f_bsize", "f_frsize", "f_namemax")
        return {name: getattr(found, name) for name in names}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self.real(path))]

    def mkdir(self, path, mode):
        os.mkdir(self.real(path), mode)

    def rename(self, old, new):
        os.rename(self.real(old), self.real(new))

    def unlink(self, path):
        os.unlink(self.real(path))

    def truncate(self, path, length, fh=None):
        os.truncate(self.real(path), length)

    def open(self, path, flags):
        while os.path.exists(self.real(path) + ".held"):
            time.sleep(0.01)
        return os.open(self.real(path), flags)

    def create(self, path, mode, flags):
        return os.open(self.real(path), flags, mode)

    def read(self, path, size, offset, fh):
        time.sleep(self.options.read_ms / 1000)
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        if self.options.append_only and offset != os.fstat(fh).st_size:
            raise mfusepy.FuseOSError(errno.EOPNOTSUPP)
        return os.pwrite(fh, data, offset)

    def flush(self, path, fh):
        time.sleep(self.options.flush_ms / 1000)

    def fsync(self, path, datasync, fh):
        self.flush(path, fh)

    def release(self, path, fh):
        os.close(fh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("mount")
    parser.add_argument("--flush-ms", type=float, default=0)
    parser.add_argument("--read-ms", type=float, default=0)
    parser.add_argument("--direct-io", action="store_true")
    parser.add_argument("--append-only", action="store_true")
    options = parser.parse_args()
    with contextlib.suppress(RuntimeError):  # which is how libfuse reports SIGTERM
        mfusepy.FUSE(Remote(options), options.mount, foreground=True)
