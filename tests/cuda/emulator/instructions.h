// The warp-wide instructions and 16-bit formats, after the PTX ISA manual.
#pragma once

#include "machine.h"

namespace emulator {

struct Exchange {
  uint64_t value, result;
  int source_lane;
};

struct MatrixLoad {
  uint32_t offset, *result;
};

struct Mma {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

using Operands = void* const (&)[32];

void shuffle_instruction(Operands lanes, Site site);
void ballot_instruction(Operands lanes, Site site);
void max_instruction(Operands lanes, Site site);
void distinct_targets_instruction(Operands lanes, Site site);
void ldmatrix_instruction(Operands lanes, Site site);
void ldmatrix_trans_instruction(Operands lanes, Site site);
void mma_f16_instruction(Operands lanes, Site site);
void mma_bf16_instruction(Operands lanes, Site site);

float from_f16(uint16_t bits);
float from_bf16(uint16_t bits);
uint16_t to_f16(float value);
uint16_t to_bf16(float value);

}  // namespace emulator
