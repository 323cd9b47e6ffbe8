// Spans for the calls that launch work or can block the host.
#include <algorithm>
#include <vector>

#include "gpu/cupti.h"
#include "gpu/work.h"

namespace tapeline::gpu::cupti {
namespace {

constexpr uint32_t kMostIds = 2048;

struct Function {
  std::string name;  // empty for one that is not wanted
  uint64_t key;
  int captures;  // what a call adds to the number of open captures
};

// By domain and id. Never destroyed: a call can come while the process exits.
std::vector<Function>* const functions = new std::vector<Function>[2];

std::vector<Function>& functions_of(Domain domain) { return functions[domain == Domain::kRuntime]; }

// "__cudaLaunchKernel_ptsz_v13000" is cudaLaunchKernel.
std::string_view public_name(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
  return name.substr(0, name.find('_'));
}

// By name, because each version of CUDA adds variants under new ids.
bool is_wanted(std::string_view name) {
  static constexpr std::string_view kStarts[] = {
      "Launch",       "GraphLaunch",     "GraphInstantiate",   "Memcpy",           "Memset",
      "Malloc",       "MemAlloc",        "MemCreate",          "MemMap",           "MemUnmap",
      "Free",         "MemFree",         "HostAlloc",          "HostRegister",     "HostUnregister",
      "MemHostAlloc", "MemHostRegister", "StreamBeginCapture", "StreamEndCapture", "ModuleLoad"};
  if (!name.starts_with("cu")) return false;
  name.remove_prefix(name.starts_with("cuda") ? 4 : 2);
  return name.ends_with("Synchronize") ||
         std::any_of(std::begin(kStarts), std::end(kStarts),
                     [&](std::string_view start) { return name.starts_with(start); });
}

void learn_names(Domain domain) {
  std::vector<Function>& known = functions_of(domain);
  known.resize(kMostIds);
  for (uint32_t id = 1; id < kMostIds; ++id) {
    const char* symbol = nullptr;
    if (api.cuptiGetCallbackName(domain, id, &symbol) != kSuccess || !symbol) continue;
    const std::string_view name = public_name(symbol);
    if (!is_wanted(name)) continue;
    const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
    known[id] = {std::string(name), label_key(kRuntimeCall, name),
                 has("BeginCapture") - has("EndCapture")};
  }
}

// No operator's token is like it, as those are aligned addresses.
const void* token_of(Domain domain, uint32_t correlation) {
  return reinterpret_cast<void*>(uintptr_t{correlation} << 2 | static_cast<uint32_t>(domain));
}

}  // namespace

std::string choose_calls(void* subscriber) {
  size_t enabled = 0;
  for (const Domain domain : {Domain::kDriver, Domain::kRuntime}) {
    if (functions_of(domain).empty()) learn_names(domain);
    for (uint32_t id = 1; id < kMostIds; ++id) {
      if (functions_of(domain)[id].name.empty()) continue;
      enabled += api.cuptiEnableCallback(1, subscriber, domain, id) == kSuccess;
    }
  }
  return enabled ? "" : "cuptiEnableCallback failed for every call";
}

void on_call(void* place, Domain domain, uint32_t id, const Call* call) {
  // CUPTI can also tell every subscriber about its own state, with data of another type.
  if ((domain != Domain::kDriver && domain != Domain::kRuntime) || id >= kMostIds) return;
  if (is_own_thread) return;
  const Function& function = functions_of(domain)[id];
  const void* token = token_of(domain, call->correlation);
  if (call->is_exit) {
    const Tick tick = now();
    if (Lane* lane = current_lane()) lane->end_matching(token, tick);
    // A capture that began before the recording must not hide a later one.
    if (function.captures < 0 && open_captures > 0) --open_captures;
    return;
  }
  if (function.captures > 0) ++open_captures;
  Lane* lane = wants_calls.load(std::memory_order_relaxed) ? current_lane() : nullptr;
  if (!lane || function.name.empty()) return;
  // The runtime calls the driver under the same correlation id, and one span tells it all.
  if (lane->top() && lane->top()->token == token_of(Domain::kRuntime, call->correlation)) return;
  try {
    const Placement placement = reinterpret_cast<PlaceCall>(place)(*lane);
    const Id known = lane->find(function.key);
    lane->begin(known ? known : lane->define_label(function.key, kRuntimeCall, function.name),
                placement, token, call->correlation);
  } catch (const std::exception&) {
    lane->tape().count(Loss::kInternalError);
  }
}

}  // namespace tapeline::gpu::cupti
