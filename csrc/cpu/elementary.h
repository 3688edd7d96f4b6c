// The exponential and the logarithm, for the arguments that a softmax gives them.
#pragma once

#include <limits>

#include "vec.h"

namespace natten {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
constexpr double kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;

template <typename T>
struct Format {
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
};

// 2^r for |r| <= 1/2.
NATTEN_INLINE Vec<float> power_of_two(Vec<float> r) {
  // The minimax fit whose constant term is 1; its relative error is 9.2e-8.
  Vec<float> sum = fma(splat(0.00132647274f), r, splat(0.00967151297f));
  sum = fma(sum, r, splat(0.0555073375f));
  sum = fma(sum, r, splat(0.240222421f));
  sum = fma(sum, r, splat(0.693146978f));
  return fma(sum, r, splat(1.0f));
}

NATTEN_INLINE Vec<double> power_of_two(Vec<double> r) {
  const auto taylor_coefficient = [](int degree) {
    double coefficient = 1;
    NATTEN_UNROLL
    for (int i = 1; i <= degree; ++i) coefficient *= kLn2 / i;
    return splat(coefficient);
  };
  Vec<double> sum = taylor_coefficient(13);
  NATTEN_UNROLL
  for (int degree = 12; degree >= 0; --degree) sum = fma(sum, r, taylor_coefficient(degree));
  return sum;
}

// Results within 2^11 of the smallest normal number become zero: subnormals are slow to multiply.
template <typename T>
NATTEN_INLINE Vec<T> exponential(Vec<T> x) {
  constexpr int kBias = Format<T>::kBias, kFractionBits = Format<T>::kFractionBits;
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr T kRounder = T(3ll << (kFractionBits - 1)) + kBias;
  x = smaller(splat(T((kBias + 1) * kLn2)), x);
  const Vec<T> rounded = fma(x, splat(T(kLog2E)), splat(kRounder));
  const Vec<T> fraction = fma(x, splat(T(kLog2E)), kRounder - rounded);
  const Vec<T> result = power_of_two(fraction) * (Vec<T>)((Bits<T>)rounded << kFractionBits);
  return x < T((12 - kBias) * kLn2) ? Vec<T>{} : result;
}

// For x that is zero, normal and positive, infinite or NaN.
template <typename T>
NATTEN_INLINE Vec<T> logarithm(Vec<T> x) {
  constexpr int kFractionBits = Format<T>::kFractionBits;
  // x = 2^exponent * m, with m between 1/sqrt(2) and sqrt(2).
  const Mask<T> exponent = (Mask<T>)((Bits<T>)x - (Bits<T>)splat(T(0.7071067811865476))) >> kFractionBits;
  const Vec<T> m = (Vec<T>)((Bits<T>)x - ((Bits<T>)exponent << kFractionBits));
  const Vec<T> z = (m - 1) / (m + 1);
  Vec<T> series = {};  // of atanh(z) / z
  NATTEN_UNROLL
  for (int odd = sizeof(T) == 4 ? 9 : 21; odd > 0; odd -= 2) series = fma(series, z * z, splat(T(1) / odd));
  const Vec<T> result = fma(__builtin_convertvector(exponent, Vec<T>), splat(T(kLn2)), (z + z) * series);
  return x == 0 ? splat(-kInfinity<T>) : x < kInfinity<T> ? result : x;
}

}  // namespace natten
