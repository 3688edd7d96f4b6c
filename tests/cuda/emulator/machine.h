// A GPU on one CPU thread: each lane is a fiber that runs until its next warp-wide instruction or barrier.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

// The line of kernel source that called a primitive.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
  std::string text() const;
};

// Mirrored by emulation.py.
struct Settings {
  int64_t order = 0;  // of blocks, warps and lanes: 0 ascending, 1 descending, else the seed of a shuffle
  int64_t detect_races = 1;
  int64_t shared_limit = 99 * 1024;
  int64_t devices = 2;
  int64_t has_kernel_image = 1;
  int64_t swap_mma_operands = 0;  // as if the kernels had misread the fragment layout
  char removed_site[128] = "";    // the barrier or wait on this "file:line" does nothing
};

struct Counters {
  int64_t mma, global_stores, bank_conflicts;
};

extern Settings settings;
extern Counters counters;
extern uint32_t current_thread, current_block, grid_blocks;

// Runs `kernel` in every thread of every block. Returns the first fault, or an empty string.
std::string run_grid(uint32_t blocks, uint32_t threads, size_t shared_bytes,
                     const std::function<void()>& kernel);

// Ends the launch.
[[noreturn]] void fault(const std::string& what, Site site);

// Waits for all 32 lanes at `site`, then calls `instruction` once with each lane's operands.
using Instruction = void (*)(void* const (&operands)[32], Site site);
void warp_wide(Instruction instruction, void* operands, Site site);

void barrier(Site site);

// Whether `settings` removes this barrier or wait.
bool is_removed(Site site);

}  // namespace emulator
