// An accelerator for Paddle, named "npu". Its memory is the host's, and it has no kernels, so
// Paddle computes on the CPU and copies the results. Paddle ships the runtime, with 1 MiB.
#include <cstdlib>
#include <string>
#include <vector>

#include "paddle/phi/backends/custom/fake_cpu_device.h"

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  InitFakeCPUDevice(params);
  params->device_type = const_cast<char*>("npu");
  global_free_memory = size_t{1} << 40;
}
