// A team's share of the last axis of a tensor. A row longer than 256 is taken in several slices.
#pragma once

#include "rows.h"

namespace natten::cuda {

NATTEN_DEVICE float widen(float x) { return x; }
NATTEN_DEVICE double widen(double x) { return x; }

template <typename T>
NATTEN_DEVICE T narrow(Wide<T> x) {
  if constexpr (std::is_floating_point_v<T>) {
    return x;
  } else {
    return T{static_cast<uint16_t>(round_pair(T{}, x, 0.0f))};
  }
}

}  // namespace natten::cuda

namespace natten::cuda::simt {

struct Vectors {
  View view;
  int dim;
  bool packed;  // rows are whole, aligned packs
};

template <typename T>
Vectors vectors(const View& view, int64_t dim) {
  const int64_t strides = view.batch | view.space[0] | view.space[1] | view.space[2] | view.head | dim;
  const bool aligned = reinterpret_cast<uintptr_t>(view.data) % alignof(Pack<T, kPack>) == 0;
  return {view, static_cast<int>(dim), aligned && view.last == 1 && strides % kPack == 0};
}

NATTEN_DEVICE int slice_length(const Schedule& s) { return kLaneElements << s.team_bits; }

// The rare cases are real calls: inlined, their addresses would take the common case's registers.
template <typename T>
NATTEN_DEVICE_CALL Pack<T, kPack> load_strided(const T* row, int64_t stride, int begin, int dim) {
  Pack<T, kPack> pack{};
  NATTEN_UNROLL
  for (int i = 0; i < kPack; ++i) {
    if (begin + i < dim) pack.at[i] = load_global(row + (begin + i) * stride);
  }
  return pack;
}

template <typename T>
NATTEN_DEVICE_CALL void store_strided(T* row, int64_t stride, int begin, int dim, Pack<T, kPack> pack) {
  NATTEN_UNROLL
  for (int i = 0; i < kPack; ++i) {
    if (begin + i < dim) store_global(row + (begin + i) * stride, pack.at[i]);
  }
}

template <typename T>
NATTEN_DEVICE_CALL Wide<T> strided_dot(const T* a, int64_t a_stride, const T* b, int64_t b_stride, int begin,
                                       int end, int step) {
  Wide<T> sum = 0;
  NATTEN_NO_UNROLL
  for (int i = begin; i < end; i += step)
    sum += widen(load_global(a + i * a_stride)) * widen(load_global(b + i * b_stride));
  return sum;
}

// Elements past the end of the row are zero.
template <typename T>
struct Slice {
  using W = Wide<T>;
  W at[kLaneElements] = {};

  static NATTEN_DEVICE int pack_begin(const Schedule& s, int slice_begin, int pack) {
    return slice_begin + ((pack << s.team_bits) + team_lane(s)) * kPack;
  }

  static NATTEN_DEVICE Slice load(const Schedule& s, const Vectors& tensor, const T* row, int slice_begin) {
    Slice slice;
    NATTEN_UNROLL
    for (int pack = 0; pack < kLaneElements / kPack; ++pack) {
      const int begin = pack_begin(s, slice_begin, pack);
      Pack<T, kPack> raw{};
      if (tensor.packed) {
        if (begin < tensor.dim) raw = load_global(reinterpret_cast<const Pack<T, kPack>*>(row + begin));
      } else {
        raw = load_strided(row, tensor.view.last, begin, tensor.dim);
      }
      NATTEN_UNROLL
      for (int i = 0; i < kPack; ++i) slice.at[pack * kPack + i] = widen(raw.at[i]);
    }
    return slice;
  }

  NATTEN_DEVICE void store(const Schedule& s, const Vectors& tensor, const Row& row, int slice_begin) const {
    if (!row.live) return;
    T* target = address<T>(tensor.view, row);
    NATTEN_UNROLL
    for (int pack = 0; pack < kLaneElements / kPack; ++pack) {
      const int begin = pack_begin(s, slice_begin, pack);
      Pack<T, kPack> raw;
      NATTEN_UNROLL
      for (int i = 0; i < kPack; ++i) raw.at[i] = narrow<T>(at[pack * kPack + i]);
      if (!tensor.packed) {
        store_strided(target, tensor.view.last, begin, tensor.dim, raw);
      } else if (begin < tensor.dim) {
        store_global(reinterpret_cast<Pack<T, kPack>*>(target + begin), raw);
      }
    }
  }

  NATTEN_DEVICE void scale(W factor) {
    NATTEN_UNROLL
    for (int i = 0; i < kLaneElements; ++i) at[i] *= factor;
  }

  NATTEN_DEVICE void add(W factor, const Slice& other) {
    NATTEN_UNROLL
    for (int i = 0; i < kLaneElements; ++i) at[i] += factor * other.at[i];
  }

  NATTEN_DEVICE W dot(const Slice& other) const {
    W sum = 0;
    NATTEN_UNROLL
    for (int i = 0; i < kLaneElements; ++i) sum += at[i] * other.at[i];
    return sum;
  }
};

// A row of a tensor with one of its slices in registers.
template <typename T>
struct Vector {
  const Vectors& tensor;
  const T* row;
  int slice_begin;
  Slice<T> slice;

  NATTEN_DEVICE Vector(const Schedule& s, const Vectors& of, const T* at, int begin)
      : tensor(of), row(at), slice_begin(begin), slice(Slice<T>::load(s, of, at, begin)) {}

  // Over the whole row, in every lane of the team. Both hold the same slice.
  NATTEN_DEVICE Wide<T> dot(const Schedule& s, const Vector& other) const {
    Wide<T> sum = slice.dot(other.slice);
    if (slice_begin > 0 || tensor.dim > slice_length(s)) {
      // In one order whichever slice is held, so that all slices of a result see the same weights.
      sum = strided_dot(row, tensor.view.last, other.row, other.tensor.view.last, team_lane(s), tensor.dim,
                        s.team_size());
    }
    return team_sum(s, sum);
  }
};

}  // namespace natten::cuda::simt
