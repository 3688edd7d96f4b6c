// A block's shared memory. It starts as NaN, and an asynchronous copy is NaN until its thread waits for it.
// Each word remembers who touched it since the last barrier, so a race is a fault whatever the order.
#pragma once

#include "machine.h"

namespace emulator::shared {

void start_block(size_t bytes);
void pass_barrier();

char* pointer(uint32_t offset);
void load(void* value, uint32_t offset, uint32_t bytes, Site site);
void store(uint32_t offset, const void* value, uint32_t bytes, Site site);

// A read by all lanes of the current warp, which is over for all of them when any goes on.
void load_for_warp(void* value, uint32_t offset, uint32_t bytes, Site site);

void start_copy(uint32_t offset, const void* value, uint32_t bytes, Site site);
void finish_copies();
void check_no_copies_pending();

}  // namespace emulator::shared
