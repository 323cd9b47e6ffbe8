// The tape format. `src/tapeline/readers/tape/file.py` reads what this file defines.
//
// A tape is a directory with one file per process. A file is a FileHeader and then chunks, each a
// whole number of pages that starts with a ChunkHeader. All numbers are little-endian.
//
// A chunk belongs to one lane, and a lane to one thread at a time, so a chunk has one writer and
// needs no lock. The writer maps the chunk, stores a record, and then raises `used`. From that
// store on the record is the kernel's to keep: a killed process loses nothing, a reader of a live
// file never sees half a record, and stopping has nothing to flush. When a thread ends, a later
// thread takes its lane over; kThread notes say who held it from when. On a remote filesystem the
// chunks are in memory instead, and a thread of tapeline's copies them to the file.
//
// Records have a fixed size, so that a reader takes a chunk as columns. Text lives in notes, which
// vary in size. A note that defines an id is written before the first record that uses the id. The
// same thing may be defined under several ids, because each lane interns on its own and forgets
// when its cache is full.
//
// A span is appended when it ends. Until then it sits in a slot of a kOpenSpans chunk, which is how
// a hung or dead program shows where it was. Start ticks rise strictly within a lane, so (lane,
// start) names a span: that is how a child points at its parent, and how a reader drops the slot of
// a span that was appended just before the process died.
//
// A span's unit of work is that of the kTurn spans that are open on its thread as it starts, and a
// sample's likewise. Turns that are open together share the time equally, as the requests in one
// batch do. So a unit costs an operator nothing, and survives a kill or a ring as any span does.
// The steps of a loop need no such spans: readers find them.
//
// A pause ends every lane: what was open then stays in its slot, and lasted until the pause as far
// as anyone knows. Frees go unseen meanwhile, so a resume states the live allocations anew.
//
// A file that has reached its limit becomes a ring. It turns its oldest chunks into kUnused ones,
// and cuts new chunks from those, so their order is that of `sequence` and not of the file. It is
// whole from the header's `horizon` on, and a reader ignores what ended earlier. The allocations
// that were alive at the horizon, and the older notes that are still needed, are in the chunks of
// kRestatedLane whose `latest` equals the horizon. Those are written before the horizon moves, and
// nothing is reused until it has, so a kill at any moment leaves a whole ring.
//
// Of the steps that it drops, a ring keeps a history: a row for each, and all the events of the
// slowest. That is in kBundle chunks, whose records are sections: a ChunkHeader with no padding and
// then its own records, so that many small ones share a page. The index is a bundle in
// kRestatedLane. It has the newest rows and the oldest, and says which bundles of kRowsLane and
// kSlowStepLane hold, by their `latest`. So the history changes just as the horizon moves.
//
// Readers skip chunk and note kinds that they do not know, and cope with a missing parent.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tapeline {

using Tick = uint64_t;
using Id = uint32_t;  // of something that a note defines; 0 is none

inline constexpr uint32_t kFormatVersion = 2;
inline constexpr char kFileMagic[8] = {'T', 'A', 'P', 'E', 'L', 'I', 'N', 'E'};
inline constexpr uint32_t kChunkMagic = 0x4b4e4843;  // "CHNK"

// One moment on three clocks. Readers turn ticks into time by interpolating between anchors.
struct Anchor {
  Tick tick;
  int64_t monotonic_ns;
  int64_t wall_ns;
};

enum class FileState : uint32_t {
  kRecording,  // or died while recording
  kExited,     // the process ended in good order
  kStopped,    // on request; the process's forked children stop too
  kFailed,     // could not be written; see `error`
  kFull,       // reached its limit, and had nothing that it could drop
};

enum class Loss : uint32_t {
  kTextCut,
  kTooManyOpenSpans,
  kStackCut,
  kTornSample,
  kInternalError,
  kNoRoomInRing,    // for a lasting note or a restated record
  kDiskNearlyFull,  // so the file stopped growing before its limit
  kStall,           // a pause, until the file could be written again
  kClockJump,       // as when the machine sleeps
};

// The recorder times itself at random ones of its hooks, and at every new chunk.
enum class RecorderTask : uint32_t {
  kBeginOperator,  // with what torch does to call it
  kEndOperator,
  kAllocate,
  kFree,
  kBeginSpan,
  kEndSpan,
  kBeginCall,
  kEndCall,
  kAddChunk,  // counts bytes
};

struct Cost {
  int64_t ticks;
  uint64_t count;
};

// Tells a process from every other, also from a later one with its pid. Zero where unknown.
struct ProcessMark {
  uint64_t boot;  // the first 16 digits of the kernel's boot id
  uint64_t pid_namespace;
  uint64_t pid;
  uint64_t started;  // as in /proc/PID/stat

  bool operator==(const ProcessMark&) const = default;
};

enum FileFlag : uint64_t {
  kIsLocked = 1,  // by flock, for as long as the writer lives
  kIsCopied = 2,  // from memory, so that a kill loses the last moments
};

struct FileHeader {
  char magic[8];
  uint32_t version;
  uint32_t header_bytes;  // where the first chunk starts
  FileState state;
  int32_t error;       // errno, when kFailed
  Anchor calibration;  // some time before `start`, so that two anchors always give a rate
  Anchor start;
  Anchor end;           // zero while recording
  uint64_t file_bytes;  // tells a whole copy from one that was cut between two chunks
  uint64_t losses[16];
  uint64_t ring_bytes;  // 0 unless the file is a ring
  Tick horizon;         // 0 until a ring has dropped something
  uint64_t is_paused;
  Cost costs[16];  // by RecorderTask

  // The rest may be all zero.
  ProcessMark writer;
  uint64_t flags;          // FileFlag
  int64_t alive_wall_ns;   // renewed every second
  uint64_t dropped_files;  // of this host's processes so far, to keep the job within its bound
  uint64_t clock;          // the same in files whose monotonic clock is the same
  int64_t job_start_ns;    // on that clock: when the first of this host's files was begun
};
static_assert(sizeof(FileHeader) == 584);

// Lanes that belong to no thread. The first holds the notes that a ring never drops.
inline constexpr uint32_t kLastingLane = ~0U, kRestatedLane = ~0U - 1;
inline constexpr uint32_t kRowsLane = ~0U - 2, kSlowStepLane = ~0U - 3;

enum class ChunkKind : uint32_t {
  kUnused,
  kNotes,
  kOpenSpans,
  kSpans,
  kPoints,
  kSamples,
  kLineCounts,
  kAllocations,
  kFrees,
  kCoreUse,
  kAwaits,
  kBundle,
  // These three are only sections of a bundle.
  kSteps,
  kStepRanges,
  kCrossingSpans,    // SpanRecords that reach out of a slow step, which its kSpans do not
  kDeviceWork = 16,  // see gpu/format.h, which also has note and label kinds from 32 to 47
};

struct ChunkHeader {
  uint32_t magic;
  ChunkKind kind;
  uint32_t bytes;  // this header included
  uint32_t used;   // bytes of whole records after this header
  uint32_t lane;
  uint32_t unused;
  Tick latest;        // in a lane's first kOpenSpans chunk: the start of its newest span
  uint64_t sequence;  // rises from chunk to chunk, or is 0 in all of them
  // From the first start to the last end of its spans, points, samples, allocations or frees, so
  // that a reader of a few steps can pass it over. `last_tick` is stored last, once the chunk is
  // full. Where it is 0, as always in format 1, a reader finds the range from the records.
  Tick first_tick;
  Tick last_tick;
  uint8_t reserved[8];
};
static_assert(sizeof(ChunkHeader) == 64);

inline ChunkHeader chunk_header(ChunkKind kind, uint32_t lane) {
  return {kChunkMagic, kind, 0, 0, lane, 0, 0, 0, 0, 0, {}};
}

// A note is this header, int64 numbers, and UTF-8 texts that each follow their uint32 length.
enum class NoteKind : uint16_t {
  kProcess = 1,  //                                | JSON object; later ones add to earlier ones
  kThread,       // tid, held since tick, lane     | name
  kThreadName,   // tid                            | name
  kAnchor,       // tick, monotonic_ns, wall_ns    |
  kHealth,       // count                          | code, message (for source_*: the file)
  kLabel,        // id, LabelKind                  | name, shapes, dtypes, args (the last 3 JSON)
  kCode,         // id, first line, CodeOrigin     | file, function
  kModule,       // id, module that path is within | model, path, class
  kFrame,        // id, caller, code, line, module |
  kSource,       //                                | file, text
  kRole,         // tick, address, Role, module    |
  kPause,        // tick                           |
  kResume,       // tick                           |
  // In the index of a ring's history. The first comes last, and says that the index is whole.
  kHistory,   // StepSign, the first bundle of rows, the one after the last
  kSlowStep,  // its bundle or 0 if it found no room, loop, number, start, end, StepFlag
  kStepEdge,  // loop, number, tick, lane: the start of one of the first steps that have no row
};

struct NoteHeader {
  uint32_t bytes;  // this header included
  NoteKind kind;
  uint8_t numbers;
  uint8_t texts;
};
static_assert(sizeof(NoteHeader) == 8);

enum class LabelKind : uint32_t {
  kOperator,
  kBackward,  // an autograd node
  kUser,
  kPython,
  kGarbageCollection,
  kCompile,
  kScript,  // a TorchScript function
  kOther,
  kMark,
  kCounter,
  kStep,
  kResident,     // the process's resident size, in bytes
  kBusyThreads,  // how many of its threads, Python's or not, were running or ready to
  kStepCount,    // how many steps the program has finished, recorded or not
  kUnit,         // a span that lasts as long as a unit of work; `link` is the unit's number
  kTurn,         // a span in which its thread works for the unit that `link` names
  kLibrary,      // the native code that a sample found its thread in
  kBatch,        // what an outermost module is called with; the value is the number of items
};

// kRuntime is Python's standard library and torch.
enum class CodeOrigin : uint32_t { kUser, kLibrary, kRuntime, kTapeline };

// What the allocation that is alive at an address is known to be for.
enum class Role : uint32_t { kUnknown, kParameter, kGradient, kOptimizer };

enum SpanFlag : uint32_t {
  kOverlaps = 1,         // other spans began during it without being inside it
  kStartsModelCall = 2,  // the first operator of a call to an outermost module
  kHasLink = 4,
  kRunsScript = 8,       // the TorchScript interpreter calls its children
  kStepsOptimizer = 16,  // `link` tells one optimizer from another
  kHasOwner = 32,        // a coroutine or generator opened it, and can be suspended in it
  kUnfinished = 128,     // in kCrossingSpans: it lasted at least this long
};
inline constexpr int kSpanFlagShift = 56;

#pragma pack(push, 4)
struct SpanRecord {
  Tick start;
  Tick parent_start;  // 0 for none
  Tick duration;
  uint64_t flags_and_covered;  // top byte: SpanFlag. Rest: ticks with at least one child open
  Id label;
  Id stack;       // the innermost kFrame
  uint32_t link;  // the same on a forward operator and on its autograd node
};
#pragma pack(pop)
static_assert(sizeof(SpanRecord) == 44);

struct OpenSpanRecord {
  Tick start;  // 0 when the slot holds no open span
  Tick parent_start;
  Tick covered;
  Tick covered_since;  // meaningful while open_children is not 0
  Tick ended;          // set when it has ended but its lane has not appended it
  Id label;
  Id stack;
  uint32_t link;
  uint32_t flags;
  uint32_t open_children;
  uint8_t reserved[68];
};
static_assert(sizeof(OpenSpanRecord) == 128);

// A mark, a counter's value, a batch or the end of a step, as its label says.
struct PointRecord {
  Tick tick;
  double value;
  Id label;
  Id stack;
};
static_assert(sizeof(PointRecord) == 24);

enum class SampleReason : uint8_t {
  kUnknown,
  kPython,
  kLibrary,
  kAutograd,
  kOperator,  // never written: the spans say so
  kDisk,
  kNetwork,
  kLock,
  kGil,
  kSleep,
  kStarved,
  kPipe,   // or a Unix socket
  kChild,  // for a process to end
};

// In format 1 it ends after `cpu_us`, and `reason` is 0.
struct SampleRecord {
  Tick tick;
  uint64_t weight_ns;
  uint32_t tid;
  Id stack;
  bool running;  // or ready to, and waiting for a core
  SampleReason reason;
  bool knows_queued;
  uint8_t unused;
  uint32_t cpu_us;     // used since the thread's last sample
  uint32_t queued_us;  // the part of its weight that it waited for a core
  Id library;          // a kLabel that names the native library that it ran or waited in
};
static_assert(sizeof(SampleRecord) == 40);

// Who had the cores that the process may use, in the interval that ends at `tick`. Times are sums
// over threads or cores.
struct CoreUseRecord {
  static constexpr uint32_t kUnknown = ~0U;
  Tick tick;
  uint32_t interval_us;
  uint32_t cores;
  uint32_t own_us;                // by this process
  uint32_t busy_us = kUnknown;    // by any process, or by the kernel
  uint32_t stolen_us = kUnknown;  // by a hypervisor
  // Of the cgroup with the tightest quota. Both are unknown where none has one.
  uint32_t throttled_us = kUnknown;
  uint32_t quota_millicores = kUnknown;
  uint32_t unused = 0;
};
static_assert(sizeof(CoreUseRecord) == 40);

// kYielded is a plain generator's, which waits for nothing but its caller.
enum class AwaitState : uint32_t { kUnknown, kAwaiting, kRunning, kYielded };

// Where the owner of an open span has been found since `since`. The span's latest record holds.
struct AwaitRecord {
  Tick tick;
  Tick span_start;
  Tick since;
  uint32_t lane;  // the span's
  Id stack;       // while it is suspended: from the owner's frame to the innermost that it awaits
  AwaitState state;
  uint32_t unused;
};
static_assert(sizeof(AwaitRecord) == 40);

// Updated in place as the line runs.
struct LineCountRecord {
  uint64_t hits;
  Tick ticks;
  Id code;
  uint32_t line;
};
static_assert(sizeof(LineCountRecord) == 24);

#pragma pack(push, 4)
struct AllocationRecord {
  Tick tick;  // for one that was there already: 0, or the tick of the resume
  uint64_t address;
  uint64_t bytes;  // top byte: the device, 0 for the CPU
  Tick span_start;
  Id stack;
};
#pragma pack(pop)
static_assert(sizeof(AllocationRecord) == 36);

struct FreeRecord {
  Tick tick;
  uint64_t address;
};
static_assert(sizeof(FreeRecord) == 16);

// What steps are counted by, the surest last. As in schema/steps.py.
enum class StepSign : uint32_t { kNone, kModelCalls, kBackwardPasses, kOptimizerSteps, kDeclared };

enum StepFlag : uint16_t { kHasCompiled = 1 };

// From one count of a loop's steps to the next.
struct StepRecord {
  Tick start;
  Tick end;
  uint32_t number;
  uint16_t loop;
  uint16_t flags;  // StepFlag
};
static_assert(sizeof(StepRecord) == 24);

// Steps that follow one another in a loop, with any that a pause hid between them.
struct StepRangeRecord {
  StepRecord all;  // with the first one's number, and the flags of any
  uint64_t count;
};
static_assert(sizeof(StepRangeRecord) == 32);

}  // namespace tapeline
