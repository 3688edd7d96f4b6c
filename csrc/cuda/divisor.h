// Division by a number that the host knows, as a multiplication.
#pragma once

#include <cstdint>

#include "../geometry.h"

namespace natten::cuda {

// Exact for dividends below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  NATTEN_INLINE uint32_t quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * multiplier >> shift);
  }

  NATTEN_INLINE int round_down(int number) const { return static_cast<int>(quotient(number) * value); }

  // Leaves the quotient in `number`.
  NATTEN_INLINE uint32_t take_remainder(uint32_t& number) const {
    const uint32_t whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};

inline Divisor divisor(int64_t value) {
  uint32_t shift = 31;
  while (int64_t{1} << (shift - 31) < value) ++shift;
  const int64_t multiplier = ((int64_t{1} << shift) + value - 1) / value;
  return {static_cast<uint32_t>(value), static_cast<uint32_t>(multiplier), shift};
}

}  // namespace natten::cuda
