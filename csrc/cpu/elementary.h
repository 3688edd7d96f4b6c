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

// The coefficients of a polynomial for 2^r, where |r| <= 1/2.
template <typename T>
struct PowerOfTwo;

// The minimax fit whose constant term is 1; its relative error is 9.2e-8.
template <>
struct PowerOfTwo<float> {
  static constexpr int kDegree = 5;
  float terms[kDegree + 1] = {1, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151297f, 0.00132647274f};
};

// The Taylor series.
template <>
struct PowerOfTwo<double> {
  static constexpr int kDegree = 13;
  double terms[kDegree + 1] = {1};
  constexpr PowerOfTwo() {
    for (int degree = 1; degree <= kDegree; ++degree) terms[degree] = terms[degree - 1] * kLn2 / degree;
  }
};

enum class Exponents { any, at_most_zero };

// Each step waits for the one before, so several vectors take the steps together.
// Results below the smallest normal number become zero.
template <typename T, Exponents Arguments, int Count>
NATTEN_INLINE void exponentiate(Vec<T> (&x)[Count]) {
  constexpr int kBias = Format<T>::kBias, kFractionBits = Format<T>::kFractionBits;
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr T kRounder = T(3ll << (kFractionBits - 1)) + kBias;
  constexpr PowerOfTwo<T> kPolynomial;
  Vec<T> fraction[Count], power[Count];
  NATTEN_UNROLL
  for (int i = 0; i < Count; ++i) {
    // At these bounds the exponent is that of zero or of infinity.
    if constexpr (Arguments == Exponents::any) x[i] = smaller(splat(T((kBias + 1) * kLn2)), x[i]);
    const Vec<T> bounded = larger(splat(T(-kBias * kLn2)), x[i]);
    const Vec<T> rounded = fma(bounded, splat(T(kLog2E)), splat(kRounder));
    fraction[i] = fma(bounded, splat(T(kLog2E)), kRounder - rounded);
    power[i] = (Vec<T>)((Bits<T>)rounded << kFractionBits);
    x[i] = splat(kPolynomial.terms[kPolynomial.kDegree]);
  }
  NATTEN_UNROLL
  for (int degree = kPolynomial.kDegree - 1; degree >= 0; --degree) {
    NATTEN_UNROLL
    for (int i = 0; i < Count; ++i)
      x[i] = in_register(fma(x[i], fraction[i], splat(kPolynomial.terms[degree])));
  }
  NATTEN_UNROLL
  for (int i = 0; i < Count; ++i) x[i] *= power[i];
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
