#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "shared_memory.h"

namespace emulator {

Settings settings;
Counters counters;
uint32_t current_thread, current_block, grid_blocks;

namespace {

constexpr size_t kStackBytes = 256 * 1024 + 320;  // not a power of two, or all stacks share cache sets
constexpr uint32_t kMaxThreads = 128;

enum class Stop { warp_wide, barrier, exit };
using Context = void* [5];

struct Lane {
  Context context;
  Stop stop;
  Instruction instruction;
  Site site;
};

Lane lanes[kMaxThreads];
void* operands[kMaxThreads / 32][32];
Context scheduler;
bool in_lane;
std::vector<uint32_t> lane_order;
uint32_t running_warp, turn;
const std::function<void()>* body;
std::string first_fault;
std::mt19937 random_bits;

// swapcontext makes a system call; these make none, and a test switches millions of times.
__attribute__((noipa)) void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void** next_in_warp() {
  in_lane = turn < 32;
  if (!in_lane) return scheduler;
  current_thread = 32 * running_warp + lane_order[turn++];
  return lanes[current_thread].context;
}

void stop_at(Stop stop, Instruction instruction, Site site) {
  Lane& lane = lanes[current_thread];
  lane.stop = stop;
  lane.instruction = instruction;
  lane.site = site;
  switch_context(lane.context, next_in_warp());
}

void lane_main() {
  switch_context(lanes[current_thread].context, scheduler);
  for (;;) {
    (*body)();
    shared::check_no_copies_pending();
    stop_at(Stop::exit, nullptr, {"the end of the kernel", 0});
  }
}

__attribute__((noipa)) void create_lane(uint32_t thread) {
  static const std::unique_ptr<char[]> stacks(new char[kMaxThreads * kStackBytes]);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {};
  start.uc_stack.ss_sp = stacks.get() + thread * kStackBytes;
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, lane_main, 0);
  current_thread = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

struct Faulted {};

void require_together(const Lane& a, const Lane& b, const char* who) {
  if (a.stop != b.stop || a.instruction != b.instruction || a.site.line != b.site.line ||
      a.site.file != b.site.file) {
    fault(std::string(who) + " diverged: another waits at " + b.site.text(), a.site);
  }
}

// Runs a warp to its next stop, and returns whether it can go on alone.
bool step_warp(uint32_t warp) {
  running_warp = warp;
  turn = 0;
  switch_context(scheduler, next_in_warp());
  if (!first_fault.empty()) throw Faulted{};
  const Lane* first = lanes + 32 * warp;
  for (int lane = 1; lane < 32; ++lane) require_together(*first, first[lane], "the lanes of a warp");
  if (first->stop != Stop::warp_wide) return false;
  first->instruction(operands[warp], first->site);
  return true;
}

std::vector<uint32_t> in_order(uint32_t count) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == 1) std::reverse(order.begin(), order.end());
  if (settings.order > 1) std::shuffle(order.begin(), order.end(), random_bits);
  return order;
}

void run_block(uint32_t warps) {
  for (;;) {
    // In the two plain orders a warp runs as far ahead of the others as the barriers let it.
    for (std::vector<uint32_t> ready = in_order(warps); !ready.empty();) {
      const auto warp = ready.begin() + (settings.order > 1 ? random_bits() % ready.size() : 0);
      if (!step_warp(*warp)) ready.erase(warp);
    }
    for (uint32_t warp = 1; warp < warps; ++warp) {
      if (lanes[0].stop == Stop::barrier || lanes[32 * warp].stop == Stop::barrier) {
        require_together(lanes[0], lanes[32 * warp], "the warps of a block");
      }
    }
    if (lanes[0].stop == Stop::exit) return;
    shared::pass_barrier();
  }
}

}  // namespace

std::string Site::text() const {
  const char* name = std::strrchr(file, '/');
  return name ? std::string(name + 1) + ":" + std::to_string(line) : file;
}

std::string run_grid(uint32_t blocks, uint32_t threads, size_t shared_bytes,
                     const std::function<void()>& kernel) {
  if (threads % 32 != 0 || threads > kMaxThreads)
    return "the emulator runs blocks of one to four whole warps";
  first_fault.clear();
  random_bits.seed(settings.order);
  lane_order = in_order(32);
  body = &kernel;
  grid_blocks = blocks;
  for (uint32_t thread = 0; thread < threads; ++thread) create_lane(thread);
  try {
    for (const uint32_t block : in_order(blocks)) {
      current_block = block;
      shared::start_block(shared_bytes);
      run_block(threads / 32);
    }
  } catch (const Faulted&) {
  }
  return first_fault;
}

void fault(const std::string& what, Site site) {
  first_fault = site.text() + ": " + what;
  if (!in_lane) throw Faulted{};
  in_lane = false;
  jump(scheduler);
  __builtin_unreachable();
}

void warp_wide(Instruction instruction, void* lane_operands, Site site) {
  operands[current_thread / 32][current_thread % 32] = lane_operands;
  stop_at(Stop::warp_wide, instruction, site);
}

void barrier(Site site) {
  if (!is_removed(site)) stop_at(Stop::barrier, nullptr, site);
}

bool is_removed(Site site) { return settings.removed_site[0] && site.text() == settings.removed_site; }

}  // namespace emulator
