#include "gpu/ranges.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define TAPELINE_HAS_NVTX true
#else
#define TAPELINE_HAS_NVTX false
#endif

namespace tapeline::gpu::ranges {

const bool kHasNvtx = TAPELINE_HAS_NVTX;

namespace {

#if !TAPELINE_HAS_NVTX
void nvtxMarkA(const char*) {}
void nvtxRangePushA(const char*) {}
void nvtxRangePop() {}
uint64_t nvtxRangeStartA(const char*) { return 0; }
void nvtxRangeEnd(uint64_t) {}
#endif

struct Nvtx final : Annotator {
  void mark(const std::string& text) override { nvtxMarkA(text.c_str()); }
  void push(const std::string& text) override { nvtxRangePushA(text.c_str()); }
  void pop() override { nvtxRangePop(); }
};

// Ended in any order, and only NVTX has those.
struct Loose {
  uint64_t id;
};

using Annotators = std::vector<Annotator*>;

// The low bit of its address tells it from a Loose.
struct Pushed {
  const Annotators* annotators;
  std::atomic<bool> has_ended{false};
};

std::atomic<const Annotators*> current{nullptr};
// An annotator written in Python may itself run operators and open spans.
thread_local constinit bool is_annotating = false;

struct Annotating {
  Annotating() { is_annotating = true; }
  ~Annotating() { is_annotating = false; }
};

// A range that ends out of turn, or on another thread, is popped as soon as its own thread can.
std::vector<Pushed*>& tidied_stack() {
  thread_local std::vector<Pushed*> stack;
  for (; !stack.empty() && stack.back()->has_ended; stack.pop_back()) {
    for (Annotator* annotator : *stack.back()->annotators) annotator->pop();
    delete stack.back();
  }
  return stack;
}

}  // namespace

void start(Annotators annotators) {
  static Annotator* const nvtx = new Nvtx;
  annotators.push_back(nvtx);
  // The old list stays, for ranges that are still open.
  if (!current || *current.load() != annotators) current = new Annotators(std::move(annotators));
  is_on = true;
}

uint64_t begin(const std::string& text, bool nests) {
  if (!is_on || is_annotating) return 0;
  if (!nests) return reinterpret_cast<uintptr_t>(new Loose{nvtxRangeStartA(text.c_str())});
  const Annotating annotating;
  Pushed* pushed = tidied_stack().emplace_back(new Pushed{current});
  for (Annotator* annotator : *pushed->annotators) annotator->push(text);
  return reinterpret_cast<uintptr_t>(pushed) | 1;
}

void end(uint64_t range) {
  if (range & 1) {
    reinterpret_cast<Pushed*>(range - 1)->has_ended = true;
    if (is_annotating) return;
    const Annotating annotating;
    tidied_stack();
  } else if (const auto* loose = reinterpret_cast<Loose*>(range)) {
    nvtxRangeEnd(loose->id);
    delete loose;
  }
}

void mark(const std::string& text) {
  if (!is_on || is_annotating) return;
  const Annotating annotating;
  for (Annotator* annotator : *current.load()) annotator->mark(text);
}

}  // namespace tapeline::gpu::ranges
