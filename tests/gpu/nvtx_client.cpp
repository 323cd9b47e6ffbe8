// What a CUDA build of torch has in torch._C._nvtx, and the CPU build lacks.
#include <nvtx3/nvToolsExt.h>

extern "C" {
int rangePushA(const char* text) { return nvtxRangePushA(text); }
int rangePop() { return nvtxRangePop(); }
int rangeStartA(const char* text) { return nvtxRangeStartA(text); }
void rangeEnd(int range) { nvtxRangeEnd(range); }
void markA(const char* text) { nvtxMarkA(text); }
}
