// The mock driver, with timers: a launch of n blocks takes 1 + |n - 4| milliseconds, and adds 1 to
// the byte at `scribbled`.
#define cuLaunchKernelEx logged_launch
#include "../kernels/mock_cuda.c"
#undef cuLaunchKernelEx
#undef cuEventElapsedTime

unsigned char *scribbled;
static float last;

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **parameters, void **extra) {
  last = 1 + abs((int)c->gridDimX - 4);
  ++*scribbled;
  return logged_launch(c, f, parameters, extra);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  NEEDS_CONTEXT;
  return GIVE(milliseconds, last);
}
