#include "instructions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "shared_memory.h"

namespace emulator {
namespace {

template <typename T>
T& as(void* operands) {
  return *static_cast<T*>(operands);
}

uint16_t element(const uint32_t* registers, int i) {
  return static_cast<uint16_t>(registers[i / 2] >> 16 * (i % 2));
}

// "Warp-level matrix load instruction: ldmatrix": lanes 8m to 8m + 7 give the rows of matrix m, and each
// group of four lanes receives one row of it, or with .trans one column.
void ldmatrix(Operands lanes, bool transposed, Site site) {
  for (int m = 0; m < 4; ++m) {
    uint16_t matrix[8][8];
    uint32_t banks_used = 0;
    for (int row = 0; row < 8; ++row) {
      const uint32_t offset = as<MatrixLoad>(lanes[8 * m + row]).offset, banks = 1u << offset / 16 % 8;
      shared::load_for_warp(matrix[row], offset, 16, site);
      counters.bank_conflicts += (banks_used & banks) != 0;
      banks_used |= banks;
    }
    for (int lane = 0; lane < 32; ++lane) {
      const auto at = [&](int i) -> uint32_t {
        return transposed ? matrix[i][lane / 4] : matrix[lane / 4][i];
      };
      as<MatrixLoad>(lanes[lane]).result[m] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
  }
}

// "Matrix Fragments for mma.m16n8k16 with floating point type".
template <float (*Widen)(uint16_t)>
void mma(Operands lanes) {
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Mma& operands = as<Mma>(lanes[lane]);
    const int group = lane >> 2, in_group = lane % 4;
    uint32_t a_registers[4];
    std::copy_n(operands.a, 4, a_registers);
    if (settings.swap_mma_operands) std::swap(a_registers[1], a_registers[2]);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = Widen(element(a_registers, i));
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = Widen(element(operands.b, i));
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i)
      as<Mma>(lanes[lane]).c[i] += product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
  }
  ++counters.mma;
}

const auto f16_values = [] {
  std::array<float, 1 << 16> values{};
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                            : exponent == 0 ? std::ldexp(float(fraction), -24)
                                            : std::ldexp(float(1024 + fraction), exponent - 25);
    values[bits] = bits >> 15 ? -magnitude : magnitude;
  }
  return values;
}();

}  // namespace

void shuffle_instruction(Operands lanes, Site) {
  for (void* lane : lanes)
    as<Exchange>(lane).result = as<Exchange>(lanes[as<Exchange>(lane).source_lane & 31]).value;
}

void ballot_instruction(Operands lanes, Site) {
  uint64_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= as<Exchange>(lanes[lane]).value << lane;
  for (void* lane : lanes) as<Exchange>(lane).result = votes;
}

void max_instruction(Operands lanes, Site) {
  int greatest = INT32_MIN;
  for (void* lane : lanes) greatest = std::max(greatest, static_cast<int>(as<Exchange>(lane).value));
  for (void* lane : lanes) as<Exchange>(lane).result = greatest;
}

// Lanes run one after another here, which would hide the update that hardware loses.
void distinct_targets_instruction(Operands lanes, Site site) {
  for (int lane = 1; lane < 32; ++lane) {
    for (int other = 0; lanes[lane] && other < lane; ++other) {
      if (lanes[lane] == lanes[other]) fault("two lanes add to one address", site);
    }
  }
}

void ldmatrix_instruction(Operands lanes, Site site) { ldmatrix(lanes, false, site); }
void ldmatrix_trans_instruction(Operands lanes, Site site) { ldmatrix(lanes, true, site); }
void mma_f16_instruction(Operands lanes, Site) { mma<from_f16>(lanes); }
void mma_bf16_instruction(Operands lanes, Site) { mma<from_bf16>(lanes); }

float from_f16(uint16_t bits) { return f16_values[bits]; }

float from_bf16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, 4);
  return value;
}

uint16_t to_f16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float magnitude = std::min(std::fabs(value), 65536.0f);
  const int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
  const int units = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<uint16_t>(std::signbit(value) << 15 | (((exponent + 14) << 10) + units));
}

uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fff;
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace emulator
