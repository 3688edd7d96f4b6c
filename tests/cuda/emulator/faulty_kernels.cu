// One kernel for each mistake that the emulator promises to catch.
#include <string>

#include "../../../csrc/cuda/launch.h"

namespace natten::cuda {
namespace {

using Chunk = Pack<uint32_t, 4>;

struct Arguments {
  const char* mistake;
  char* memory;
};

void faulty(const Arguments a) {
  const auto is = [&](const char* name) { return std::strcmp(a.mistake, name) == 0; };
  const uint32_t thread = thread_index();
  const Chunk* chunks = reinterpret_cast<const Chunk*>(a.memory);
  uint32_t matrices[4];
  if (is("misaligned copy source"))
    copy_async(16 * thread, reinterpret_cast<const Chunk*>(a.memory + 8), true);
  if (is("misaligned copy target")) copy_async(16 * thread + 8, chunks, true);
  if (is("misaligned vector")) load_global(reinterpret_cast<const Chunk*>(a.memory + 4));
  if (is("misaligned matrix row")) load_matrices<false>(matrices, 8);
  if (is("shared overflow")) store_shared(4096 + 4 * thread, thread);
  if (is("global overflow")) copy_async(16 * thread, chunks + thread, true), wait_for_copies();
  if (is("uninitialised read")) load_shared<uint32_t>(0);
  if (is("abandoned copy")) copy_async(16 * thread, chunks, true);
  if (is("diverged shuffle") && thread % 2) shuffle_xor(thread, 2);
  if (is("diverged barrier") && thread >= 32) barrier();
  if (is("colliding adds")) warp_add(reinterpret_cast<float*>(a.memory), 1, thread % 16 == 0);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const char* emulator_make_mistake(const char* mistake,
                                                                                    char* memory) {
  Arguments arguments{mistake, memory};
  void* pointers[] = {&arguments};
  const unsigned blocks = mistake == std::string("too many blocks") ? 1u << 31 : 1;
  const size_t shared_bytes = mistake == std::string("no opt-in") ? 64 * 1024 : 4096;
  const auto stream = reinterpret_cast<cudaStream_t>(mistake == std::string("foreign stream") ? 101 : 0);
  const cudaError_t status =
      cudaLaunchKernel(faulty, dim3(blocks), dim3(kThreads), pointers, shared_bytes, stream);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace natten::cuda
