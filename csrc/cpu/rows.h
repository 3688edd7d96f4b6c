// Moves rows between the caller's tensors (any dtype, any strides) and matrices in scratch memory.
#pragma once

#include <algorithm>

#include "../params.h"
#include "halves.h"
#include "vec.h"

namespace natten {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <typename T>
constexpr int kPanel = 128 / sizeof(T);

// Columns are cut into panels, each stored row after row. The distance between rows is then a
// constant, so a kernel reaches a run of keys from one pointer. Zeros pad rows to whole vectors.
template <typename T>
struct Matrix {
  T* data;
  int64_t panel_stride, columns;

  NATTEN_INLINE int64_t offset(uint64_t column) const {
    return column / kPanel<T> * panel_stride + column % kPanel<T>;
  }
  NATTEN_INLINE T* at(int64_t row, int64_t column) const { return data + row * kPanel<T> + offset(column); }

  void clear(int64_t first_row, int64_t rows) const {
    for (int64_t column = 0; column < columns; column += kPanel<T>)
      std::memset(at(first_row, column), 0, rows * kPanel<T> * sizeof(T));
  }
};

// How the elements of a row lie in a tensor.
struct RowFormat {
  DType dtype;
  int64_t length, stride;
};

constexpr int element_bytes(DType dtype) { return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2; }

template <typename T>
struct Plain {
  using Stored = T;
  static NATTEN_INLINE Vec<T> read(const void* from) { return load_as<Vec<T>>(from); }
  static NATTEN_INLINE void write(void* to, Vec<T> value) { std::memcpy(to, &value, sizeof value); }
};

// Leaves bfloat16 numbers as they are, two to a lane.
struct BFloat16Pairs : Plain<float> {
  using Stored = uint16_t;
};

template <typename T, typename Action>
NATTEN_INLINE auto with_codec(DType dtype, Action action) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::float16) return action(Float16());
    if (dtype == DType::bfloat16) return action(BFloat16());
  }
  return action(Plain<T>());
}

// Splits a row into vectors. The leading `whole` ones are contiguous and full, and move directly.
template <typename T, typename Codec>
struct RowCodec {
  using Stored = typename Codec::Stored;
  static constexpr int kStep = std::is_same_v<Codec, BFloat16Pairs> ? 2 * kLanes<T> : kLanes<T>;
  static constexpr int kStepBytes = kStep * sizeof(Stored);
  int64_t length, stride, whole, vectors;

  explicit RowCodec(const RowFormat& format)
      : length(format.length), stride(format.stride), whole(stride == 1 ? length / kStep : 0),
        vectors(ceil_div(length, kStep)) {}

  NATTEN_NOINLINE Vec<T> read_slowly(const char* row, int64_t vector) const {
    Stored staged[kStep] = {};
    const int64_t first = vector * kStep, count = std::min<int64_t>(kStep, length - first);
    for (int64_t i = 0; i < count; ++i) staged[i] = load_as<Stored>(row + byte_of(first + i));
    return Codec::read(staged);
  }

  NATTEN_NOINLINE void write_slowly(char* row, int64_t vector, Vec<T> value) const {
    Stored staged[kStep];
    Codec::write(staged, value);
    const int64_t first = vector * kStep, count = std::min<int64_t>(kStep, length - first);
    for (int64_t i = 0; i < count; ++i) std::memcpy(row + byte_of(first + i), staged + i, sizeof(Stored));
  }

  int64_t byte_of(int64_t element) const { return element * stride * int64_t(sizeof(Stored)); }
};

// Vectors are moved this many at a time, to spread the cost of the loop.
template <typename T>
constexpr int kBurst = std::min(4, kPanel<T> / kLanes<T>);

template <typename T, typename Codec>
NATTEN_NOINLINE bool read_rows_as(const RowFormat& format, char* const* rows, int count, const Matrix<T> to,
                                  int64_t first_row) {
  const RowCodec<T, Codec> codec(format);
  const int64_t whole = codec.whole, vectors = codec.vectors;
  Bits<T> not_finite = {};
  for (int i = 0; i < count; ++i) {
    const char* row = rows[i];
    if (!row) {
      to.clear(first_row + i, 1);
      continue;
    }
    const auto put = [&](T* place, Vec<T> value) {
      not_finite |= (Bits<T>)(value - value);
      store(place, value);
    };
    int64_t vector = 0;
    for (; vector + kBurst<T> <= whole; vector += kBurst<T>) {
      T* place = to.at(first_row + i, vector * kLanes<T>);
      NATTEN_UNROLL
      for (int v = 0; v < kBurst<T>; ++v) put(place + v * kLanes<T>, Codec::read(row + (vector + v) * codec.kStepBytes));
    }
    for (; vector < vectors; ++vector)
      put(to.at(first_row + i, vector * kLanes<T>),
          vector < whole ? Codec::read(row + vector * codec.kStepBytes) : codec.read_slowly(row, vector));
  }
  return !any<T>(not_finite);
}

// A null row is read as zeros. Returns whether every number was finite.
template <typename T>
bool read_rows(const RowFormat& format, char* const* rows, int count, const Matrix<T>& to, int64_t first_row = 0) {
  return with_codec<T>(format.dtype, [&](auto codec) {
    return read_rows_as<T, decltype(codec)>(format, rows, count, to, first_row);
  });
}

template <typename T, typename Codec>
NATTEN_NOINLINE void write_rows_as(const RowFormat& format, char* const* rows, int count, const Matrix<T> from,
                                   int64_t first_row, const T* factors) {
  const RowCodec<T, Codec> codec(format);
  const int64_t whole = codec.whole, vectors = codec.vectors;
  for (int i = 0; i < count; ++i) {
    char* row = rows[i];
    if (!row) continue;
    const Vec<T> factor = splat(factors[i]);
    int64_t vector = 0;
    for (; vector + kBurst<T> <= whole; vector += kBurst<T>) {
      const T* place = from.at(first_row + i, vector * kLanes<T>);
      NATTEN_UNROLL
      for (int v = 0; v < kBurst<T>; ++v)
        Codec::write(row + (vector + v) * codec.kStepBytes, load(place + v * kLanes<T>) * factor);
    }
    for (; vector < vectors; ++vector) {
      const Vec<T> value = load(from.at(first_row + i, vector * kLanes<T>)) * factor;
      if (vector < whole) {
        Codec::write(row + vector * codec.kStepBytes, value);
      } else {
        codec.write_slowly(row, vector, value);
      }
    }
  }
}

// Each row is multiplied by its factor. A null row is skipped.
template <typename T>
void write_rows(const RowFormat& format, char* const* rows, int count, const Matrix<T>& from, int64_t first_row,
                const T* factors) {
  with_codec<T>(format.dtype, [&](auto codec) {
    write_rows_as<T, decltype(codec)>(format, rows, count, from, first_row, factors);
  });
}

}  // namespace natten
