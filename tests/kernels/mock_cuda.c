// A stand-in for libcuda.so.1: sm_90 devices that run nothing and log what they are asked to do.
// MOCK_GPUS says how many there are, if not one. Their memory is the host's, and copies do happen.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#define LOG(...) (printf(__VA_ARGS__), fflush(stdout), CUDA_SUCCESS)
#define GIVE(where, value) (*(where) = (value), CUDA_SUCCESS)
#define IGNORE(name, ...) CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }

// The test sets these: the size of each of the kernel's parameters, and of its binary.
int parameter_sizes[64], binary_size;
unsigned char binary[1 << 20];
static __thread CUcontext contexts[16];
static __thread int top;
#define current contexts[top]

IGNORE(cuInit, unsigned flags)
IGNORE(cuModuleUnload, CUmodule module)
IGNORE(cuCtxSetLimit, CUlimit limit, size_t value)
IGNORE(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
CUresult cuDriverGetVersion(int *version) { return GIVE(version, 13000); }
CUresult cuGetErrorString(CUresult error, const char **text) { return GIVE(text, "mock"); }
CUresult cuGetErrorName(CUresult error, const char **name) {
  return GIVE(name, error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "MOCK");
}
CUresult cuDeviceGetCount(int *count) { return GIVE(count, atoi(getenv("MOCK_GPUS") ?: "1")); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return GIVE(device, ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice d) { return GIVE(context, (CUcontext)(8L + d)); }
CUresult cuCtxGetCurrent(CUcontext *context) { return GIVE(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return GIVE(&current, context); }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts[++top] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return top--, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return current ? GIVE(device, (long)current - 8) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return GIVE(value, 0); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return GIVE(status, 0); }
CUresult cuStreamSynchronize(CUstream stream) { return LOG("synchronize %lu\n", (uintptr_t)stream); }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) { return GIVE(f, (CUfunction)24); }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return GIVE(value, 9);
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return GIVE(value, 0);
  if (which == CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return GIVE(value, 1024);
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK) return GIVE(value, 49152);
  if (which == CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK) return GIVE(value, 65536);
  if (which == CU_DEVICE_ATTRIBUTE_WARP_SIZE) return GIVE(value, 32);
  if (which == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) return GIVE(value, 50 << 20);
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return GIVE(value, 114 + device);
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return GIVE(value, 232448);
  if (which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) return GIVE(value, 1);
  return GIVE(value, 233472);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { return GIVE(bytes, 80UL << 30); }

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

// What cuda.core calls. It finds each function through this one, which prefers the newest version.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  char newest[128];
  void *self = dlopen("libcuda.so.1", RTLD_NOW);
  snprintf(newest, sizeof newest, "%s_v2", name);
  return GIVE(function, dlsym(self, newest) ?: dlsym(self, name) ?: (void *)unsupported);
}

IGNORE(cuLibraryUnload, CUlibrary library)
CUresult cuLibraryGetKernel(CUkernel *k, CUlibrary library, const char *name) { return GIVE(k, (CUkernel)32); }

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *a, void **b, unsigned c,
                           CUlibraryOption *d, void **e, unsigned f) {
  *library = (CUlibrary)40;
  return LOG("library %s\n", binary_size && !memcmp(image, binary, binary_size) ? "expected" : "other");
}

// The answer says what was asked, of which device.
CUresult cuKernelGetAttribute(int *value, CUfunction_attribute which, CUkernel kernel, CUdevice device) {
  *value = 100 * device + which;
  return LOG("attribute %d of device %d\n", which, device);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  return GIVE(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return GIVE((int *)value, pointer >> 32);
  return GIVE((CUdeviceptr *)value, pointer);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)16;
  return LOG("load %s\n", binary_size && !memcmp(image, binary, binary_size) ? "expected" : "other");
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  memcpy(map, &address, sizeof address);
  return LOG("map %lu sizes %lu %lu stride %lu box %u %u\n", (uintptr_t)address, sizes[1], sizes[0],
             strides[0], box[1], box[0]);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **parameters, void **extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  flockfile(stdout);
  printf("launch grid %u threads %u shared %u stream %lu with", c->gridDimX * c->gridDimY * c->gridDimZ,
         c->blockDimX, c->sharedMemBytes, (uintptr_t)c->hStream);
  for (int n = 0; parameter_sizes[n]; n++)
    printf(" %ld", parameter_sizes[n] == 4 ? *(int32_t *)parameters[n] : *(int64_t *)parameters[n]);
  LOG("\n");
  return funlockfile(stdout), CUDA_SUCCESS;
}

// Streams are numbered from 101 and events from 1001. While the test sets `is_stalled`, no event
// completes, and with `fault` set each one reports it.
int is_stalled, fault, live_allocations;
static long streams = 100, events = 1000;
static CUcontext stream_contexts[1000];
#define NEXT(counter) __atomic_add_fetch(&counter, 1, __ATOMIC_SEQ_CST)
#define NEEDS_CONTEXT if (!current) return CUDA_ERROR_INVALID_CONTEXT

IGNORE(cuDevicePrimaryCtxRelease, CUdevice device)
IGNORE(cuStreamDestroy, CUstream stream)
IGNORE(cuEventDestroy, CUevent event)
IGNORE(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode)
CUresult cuCtxGetStreamPriorityRange(int *least, int *most) { return *least = 0, GIVE(most, -5); }
CUresult cuStreamGetCtx(CUstream s, CUcontext *context) { return GIVE(context, stream_contexts[(long)s] ?: current); }
CUresult cuEventQuery(CUevent event) { return fault ?: is_stalled ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return LOG("record %ld on %ld\n", event, stream); }
CUresult cuStreamWaitEvent(CUstream s, CUevent event, unsigned flags) { return LOG("%ld follows %ld\n", s, event); }

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  NEEDS_CONTEXT;
  *stream = (CUstream)NEXT(streams);
  stream_contexts[(long)*stream] = current;
  return LOG("stream %ld on device %ld with flags %u\n", *stream, (long)current - 8, flags);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  NEEDS_CONTEXT;
  return GIVE(event, (CUevent)NEXT(events));
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) { return GIVE(pool, (CUmemoryPool)48); }
IGNORE(cuMemPoolSetAttribute, CUmemoryPool pool, CUmemPool_attribute which, void *value)
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) { return GIVE((cuuint64_t *)value, 0); }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
  if (size > 1 << 30 || posix_memalign((void **)pointer, 256, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  memset((void *)*pointer, 0xab, size);
  return NEXT(live_allocations), CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  __atomic_sub_fetch(&live_allocations, 1, __ATOMIC_SEQ_CST);
  return free((void *)pointer), CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, size_t size, CUstream stream) {
  return memset((void *)pointer, value, size), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  NEEDS_CONTEXT;
  memcpy((void *)to, (void *)from, size);
  return LOG("copy %zu on %ld\n", size, stream);
}
