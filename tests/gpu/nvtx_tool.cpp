// Stands where Nsight would: NVTX loads it by NVTX_INJECTION64_PATH. It appends a line for each
// call to the file that NVTX_LOG names.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

void log(const char* what, const std::string& text) {
  FILE* file = std::fopen(std::getenv("NVTX_LOG"), "a");
  std::fprintf(file, "%d %s %s\n", gettid(), what, text.c_str());
  std::fclose(file);
}

std::atomic<nvtxRangeId_t> ranges{0};

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table;
  unsigned size;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) return 0;
  const auto set = [&](int id, auto* function) {
    *table[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  };
  set(NVTX_CBID_CORE_MarkA, +[](const char* text) { log("mark", text); });
  set(NVTX_CBID_CORE_RangePushA, +[](const char* text) { return log("push", text), 0; });
  set(NVTX_CBID_CORE_RangePop, +[] { return log("pop", ""), 0; });
  set(NVTX_CBID_CORE_RangeStartA, +[](const char* text) { return log("start", text), ++ranges; });
  set(NVTX_CBID_CORE_RangeEnd, +[](nvtxRangeId_t range) { log("end", std::to_string(range)); });
  return 1;
}
