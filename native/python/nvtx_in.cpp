// Turns the ranges of NVIDIA's `nvtx` package into spans. That package does nothing unless a tool
// is injected into it, so this extension is also such a tool. See record/engines/nvtx.py.
#if __has_include(<nvtx3/nvToolsExt.h>)
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstring>
#include <map>
#include <vector>

#include "gpu/work.h"
#include "python/objects.h"
#include "python/stacks.h"

namespace tapeline {
namespace {

using Domain = nvtxDomainHandle_t;
using Attributes = const nvtxEventAttributes_t*;

// A registered string's handle is a copy of its text.
const char* text_of(Attributes attributes) {
  const char* text = nullptr;
  if (attributes && attributes->messageType == NVTX_MESSAGE_TYPE_ASCII) {
    text = attributes->message.ascii;
  } else if (attributes && attributes->messageType == NVTX_MESSAGE_TYPE_REGISTERED) {
    text = reinterpret_cast<const char*>(attributes->message.registered);
  }
  return text && *text ? text : "(unnamed range)";
}

SpanHandle open_span(Attributes attributes) {
  Lane* lane = current_lane();
  if (!lane) return {};
  return contained(*lane, [&] {
    const Placement placement = place(*lane, cpython::current_frame(), Event::kRange);
    const Id label = gpu::plain_label(*lane, LabelKind::kUser, text_of(attributes));
    return handle_of(*lane, lane->begin(label, placement));
  });
}

void mark(Domain, Attributes attributes) {
  Lane* lane = current_lane();
  if (!lane) return;
  contained(*lane, [&] {
    const Id stack = place(*lane, cpython::current_frame(), Event::kPoint).stack;
    lane->point(gpu::plain_label(*lane, LabelKind::kMark, text_of(attributes)), stack, 0);
  });
}

// Kept while recording is off too, so that a pop after a start still finds its push.
thread_local std::map<Domain, std::vector<SpanHandle>> pushed;

int push(Domain domain, Attributes attributes) {
  const SpanHandle handle = open_span(attributes);
  pushed[domain].push_back(handle);
  return pushed[domain].size() - 1;
}

int pop(Domain domain) {
  std::vector<SpanHandle>& stack = pushed[domain];
  if (stack.empty()) return -1;
  end_span(stack.back());
  stack.pop_back();
  return stack.size();
}

// By number, since a program can end a range twice. The package calls these two with the GIL.
auto& started = *new std::map<nvtxRangeId_t, SpanHandle>;

nvtxRangeId_t start(Domain, Attributes attributes) {
  static nvtxRangeId_t last = 0;
  const SpanHandle handle = open_span(attributes);
  started[++last] = handle;
  return last;
}

void end(Domain, nvtxRangeId_t range) {
  if (const auto found = started.extract(range)) end_span(found.mapped());
}

char* create_domain(const char* name) { return strdup(name ? name : ""); }
char* register_string(Domain, const char* text) { return strdup(text ? text : ""); }

}  // namespace
}  // namespace tapeline

extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t export_table) {
  using namespace tapeline;
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (!callbacks || !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size) ||
      size <= NVTX_CBID_CORE2_DomainCreateA) {
    return 0;
  }
  const auto set = [&](int id, auto* function) {
    *table[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  };
  set(NVTX_CBID_CORE2_DomainMarkEx, mark);
  set(NVTX_CBID_CORE2_DomainRangePushEx, push);
  set(NVTX_CBID_CORE2_DomainRangePop, pop);
  set(NVTX_CBID_CORE2_DomainRangeStartEx, start);
  set(NVTX_CBID_CORE2_DomainRangeEnd, end);
  set(NVTX_CBID_CORE2_DomainCreateA, create_domain);
  set(NVTX_CBID_CORE2_DomainRegisterStringA, register_string);
  return 1;
}
#endif
