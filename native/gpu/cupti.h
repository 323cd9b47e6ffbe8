// Records each kernel, copy and fill from CUPTI's activity records, and each call that launches
// work or blocks the host from its callbacks.
//
// A callback runs on the calling thread, so the call becomes a span inside its operator with no
// cost to operators that launch nothing, and a kernel that Python launches directly gets its line.
#pragma once

#include <string>

#include "core/lane.h"
#include "gpu/cupti_api.h"

namespace tapeline::gpu::cupti {

// Where the calling thread is. It may hold any lock, and so must not wait for the GIL.
using PlaceCall = Placement (*)(Lane&);

bool has_driver();
// Both return why they failed, or nothing. Only start() may initialise CUDA.
std::string load(const std::string& library);
std::string start(PlaceCall place);
// Once started. It waits for nothing: work that was launched before still gets its record.
void see_work(bool is_wanted);
// Waits for queued work, and writes its records. `finalize` also detaches CUPTI from the process.
void stop(bool finalize);

// Between the files of this folder.
inline Functions api{};
std::string choose_calls(void* subscriber);
void on_call(void* place, Domain domain, uint32_t id, const Call* call);
inline std::atomic<bool> wants_calls{false};
inline thread_local constinit bool is_own_thread = false;
inline std::atomic<int> open_captures{0};
void give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records);
void take_buffer(void* context, uint32_t stream, uint8_t* buffer, size_t bytes, size_t used);
void report_dropped();
inline std::atomic<int64_t> started_ns{0};

}  // namespace tapeline::gpu::cupti
