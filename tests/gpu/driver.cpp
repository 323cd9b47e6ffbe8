// A stand-in for libcuda.so.1, over the simulated device.
#include <cuda.h>

#include "streams.h"

extern "C" {

int cuda_is_initialized = 0;
thread_local CUcontext current = nullptr;

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = sim::kDevices;
  return cuda_is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) {
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(intptr_t{device} + 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  for (int stream = 0; stream < sim::kStreams; ++stream) {
    sim::stream_of(reinterpret_cast<intptr_t>(current) - 1, stream).synchronize();
  }
  return CUDA_SUCCESS;
}
}
