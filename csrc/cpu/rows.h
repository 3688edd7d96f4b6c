// Moves rows between the caller's tensors (any dtype, any strides) and matrices in scratch memory.
#pragma once

#include "boxes.h"
#include "halves.h"
#include "vec.h"

namespace natten {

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

  NATTEN_INLINE void clear(int64_t first_row, int64_t rows) const {
    for (int64_t column = 0; column < columns; column += kPanel<T>)
      for (T *place = at(first_row, column), *end = place + rows * kPanel<T>; place < end;
           place += kPanel<T>) {
        NATTEN_UNROLL
        for (int i = 0; i < kPanel<T>; i += kLanes<T>) store(place + i, in_register(Vec<T>{}));
      }
  }
};

// How the elements of a row lie in a tensor.
struct RowFormat {
  DType dtype;
  int64_t length, stride;
};

// Up to 32 rows of a tensor.
struct Rows {
  char* corner;
  const int64_t* offsets;
  uint32_t present;  // one bit per row

  // Calls visit(index, row) for those that are present.
  template <typename Visit>
  NATTEN_INLINE void for_each(Visit visit) const {
    for (uint32_t left = present; left; left &= left - 1) {
      const uint64_t index = __builtin_ctz(left);
      visit(index, corner + offsets[index]);
    }
  }
};

constexpr uint32_t low_bits(int count) { return (uint64_t(1) << count) - 1; }

constexpr int element_bytes(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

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

// Splits rows into vectors. The leading `whole` ones are contiguous and full, and move directly.
template <typename T, typename Codec>
struct RowCodec {
  using Stored = typename Codec::Stored;
  static constexpr int kStep = std::is_same_v<Codec, BFloat16Pairs> ? 2 * kLanes<T> : kLanes<T>;
  static constexpr int kStepBytes = kStep * sizeof(Stored);
  const RowFormat& format;

  // Calls move(Constant<count>(), first vector) for whole vectors, and slowly(vector) for the others.
  template <typename Move, typename Slowly>
  NATTEN_INLINE void for_each_burst(Move move, Slowly slowly) const {
    constexpr int kBurst = std::min(4, kPanel<T> / kLanes<T>);
    const int64_t whole = format.stride == 1 ? uint64_t(format.length) / kStep : 0;
    int64_t vector = 0;
    for (; vector + kBurst <= whole; vector += kBurst) move(Constant<kBurst>(), vector);
    for (; vector < whole; ++vector) move(Constant<1>(), vector);
    for (; vector * kStep < format.length; ++vector) slowly(vector);
  }

  NATTEN_NOINLINE Vec<T> read_slowly(const char* row, int64_t vector) const {
    Stored staged[kStep] = {};
    const int64_t first = vector * kStep, count = std::min<int64_t>(kStep, format.length - first);
    for (int64_t i = 0; i < count; ++i) staged[i] = load_as<Stored>(row + byte_of(first + i));
    return Codec::read(staged);
  }

  NATTEN_NOINLINE void write_slowly(char* row, int64_t vector, Vec<T> value) const {
    Stored staged[kStep];
    Codec::write(staged, value);
    const int64_t first = vector * kStep, count = std::min<int64_t>(kStep, format.length - first);
    for (int64_t i = 0; i < count; ++i) std::memcpy(row + byte_of(first + i), staged + i, sizeof(Stored));
  }

  int64_t byte_of(int64_t element) const { return element * format.stride * int64_t(sizeof(Stored)); }
};

// `Source` is like Rows. Returns true only if every number was finite, and nearly always then.
template <typename T, typename Codec, typename Source>
NATTEN_NOINLINE bool read_rows_as(const RowFormat& format, const Source& tensor, const Matrix<T>& to) {
  const RowCodec<T, Codec> codec{format};
  const Source rows = tensor;
  Vec<T> sums[4] = {};
  const auto put = [&](T* place, Vec<T> value, Vec<T>& sum) {
    value = in_register(value);
    sum += value, store(place, value);
  };
  codec.for_each_burst(
      [&](auto count, int64_t vector) {
        T* const column = to.at(0, vector * kLanes<T>);
        rows.for_each([&](int64_t i, const char* row) {
          NATTEN_UNROLL
          for (int v = 0; v < decltype(count)::value; ++v)
            put(column + i * kPanel<T> + v * kLanes<T>, Codec::read(row + (vector + v) * codec.kStepBytes),
                sums[v]);
        });
      },
      [&](int64_t vector) {
        rows.for_each([&](int64_t i, const char* row) {
          put(to.at(i, vector * kLanes<T>), codec.read_slowly(row, vector), sums[0]);
        });
      });
  const Vec<T> sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return lane_bits<T>(sum - sum != 0) == 0;
}

template <typename T, typename Source>
NATTEN_INLINE bool read_rows(const RowFormat& format, const Source& rows, const Matrix<T>& to) {
  return with_codec<T>(format.dtype,
                       [&](auto codec) { return read_rows_as<T, decltype(codec)>(format, rows, to); });
}

// `factors` has one per row of the matrix, or is the one for all.
template <bool Clears, typename T, typename Codec, typename Target, typename Factors>
NATTEN_NOINLINE void write_rows_as(const RowFormat& format, const Target& tensor, const Matrix<T>& from,
                                   Factors factors) {
  const RowCodec<T, Codec> codec{format};
  const Target rows = tensor;
  const auto factor_of = [&]([[maybe_unused]] int64_t row) {
    if constexpr (std::is_pointer_v<Factors>) {
      return splat(factors[row]);
    } else {
      return splat(factors);
    }
  };
  const auto take = [](T* place, Vec<T> factor) {
    const Vec<T> value = load(place);
    if constexpr (Clears) store(place, Vec<T>{});
    return fma(value, factor, Vec<T>{});  // the sign of a zero sum may depend on the blocks; this drops it
  };
  codec.for_each_burst(
      [&](auto count, int64_t vector) {
        T* const column = from.at(0, vector * kLanes<T>);
        rows.for_each([&](int64_t i, char* row) {
          const Vec<T> factor = factor_of(i);
          NATTEN_UNROLL
          for (int v = 0; v < decltype(count)::value; ++v)
            Codec::write(row + (vector + v) * codec.kStepBytes,
                         take(column + i * kPanel<T> + v * kLanes<T>, factor));
        });
      },
      [&](int64_t vector) {
        rows.for_each([&](int64_t i, char* row) {
          codec.write_slowly(row, vector, take(from.at(i, vector * kLanes<T>), factor_of(i)));
        });
      });
}

// Each row is multiplied by its factor. If it `Clears`, the matrix's rows become zero.
template <bool Clears = false, typename T, typename Target, typename Factors>
NATTEN_INLINE void write_rows(const RowFormat& format, const Target& rows, const Matrix<T>& from,
                              Factors factors) {
  with_codec<T>(format.dtype,
                [&](auto codec) { write_rows_as<Clears, T, decltype(codec)>(format, rows, from, factors); });
}

}  // namespace natten
