// A team's share of the last axis of a tensor.
//
// Each kernel comes in two forms. The packed one takes rows of at most 256 contiguous, aligned elements.
// The other takes any row: element by element, and in several slices if it is longer.
#pragma once

#include <initializer_list>

#include "runs.h"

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
};

inline Vectors vectors(const View& view, int64_t dim) { return {view, static_cast<int>(dim)}; }

template <typename T>
bool is_packed(const Vectors& tensor) {
  const View& view = tensor.view;
  const int64_t strides = view.batch | view.space[0] | view.space[1] | view.space[2] | view.head | tensor.dim;
  const bool aligned = reinterpret_cast<uintptr_t>(view.data) % sizeof(Pack<T, kPack>) == 0;
  return !view.data ||
         (aligned && view.last == 1 && strides % kPack == 0 && tensor.dim <= 32 * kLaneElements);
}

// Calls `function` with a value of the element type, and whether to use the packed form as a constant.
template <typename Function>
void with_form(DType dtype, std::initializer_list<Vectors> tensors, Function function) {
  with_element_type(dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      if (std::all_of(tensors.begin(), tensors.end(), is_packed<T>))
        return function(element, std::true_type{});
    }
    function(element, std::false_type{});
  });
}

template <bool Packed, typename Visit>
NATTEN_DEVICE void for_each_slice(const Schedule& s, int dim, Visit visit) {
  if constexpr (Packed) {
    visit(0);
  } else {
    for (int begin = 0; begin < dim; begin += kLaneElements << s.team_bits) visit(begin);
  }
}

// The strided accesses are real calls: inlined, their addresses would take most of the registers.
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

// One slice of a row, in registers. Elements past the end of the row are zero.
template <typename T, bool Packed>
class Slice {
  using W = Wide<T>;
  using Raw = Pack<T, kPack>;

 public:
  NATTEN_DEVICE Slice(const Schedule& s, const Vectors& tensor, int begin)
      : s_(s), tensor_(tensor), begin_(begin) {}

  NATTEN_DEVICE Slice(const Schedule& s, const Vectors& tensor, int begin, const T* row)
      : Slice(s, tensor, begin) {
    row_ = row;
    NATTEN_UNROLL
    for (int pack = 0; pack < kLaneElements / kPack; ++pack) {
      const int first = first_element(pack);
      Raw raw{};
      if constexpr (!Packed) {
        raw = load_strided(row, tensor.view.last, first, tensor.dim);
      } else if (first < tensor.dim) {
        raw = load_global(reinterpret_cast<const Raw*>(row + first));
      }
      NATTEN_UNROLL
      for (int i = 0; i < kPack; ++i) at_[pack * kPack + i] = widen(raw.at[i]);
    }
  }

  NATTEN_DEVICE void store(const Row& row) const {
    if (!row.live) return;
    T* target = address<T>(tensor_.view, row);
    NATTEN_UNROLL
    for (int pack = 0; pack < kLaneElements / kPack; ++pack) {
      const int first = first_element(pack);
      Raw raw;
      NATTEN_UNROLL
      for (int i = 0; i < kPack; ++i) raw.at[i] = narrow<T>(at_[pack * kPack + i]);
      if constexpr (!Packed) {
        store_strided(target, tensor_.view.last, first, tensor_.dim, raw);
      } else if (first < tensor_.dim) {
        store_global(reinterpret_cast<Raw*>(target + first), raw);
      }
    }
  }

  NATTEN_DEVICE void scale(W factor) {
    NATTEN_UNROLL
    for (int i = 0; i < kLaneElements; ++i) at_[i] *= factor;
  }

  // Predicated and not skipped, so that the loads of `other` start before the factor is known.
  NATTEN_DEVICE void add_if(bool live, W factor, const Slice& other) {
    NATTEN_UNROLL
    for (int i = 0; i < kLaneElements; ++i) at_[i] = live ? at_[i] + factor * other.at_[i] : at_[i];
  }

  // Of the two whole rows, in every lane of the team. Both were loaded, from the same `begin`.
  NATTEN_DEVICE W dot(const Slice& other) const {
    W sum = 0;
    if (Packed || (begin_ == 0 && tensor_.dim <= kLaneElements << s_.team_bits)) {
      NATTEN_UNROLL
      for (int i = 0; i < kLaneElements; ++i) sum += at_[i] * other.at_[i];
    } else {
      sum = strided_dot(row_, tensor_.view.last, other.row_, other.tensor_.view.last, team_lane(s_),
                        tensor_.dim, s_.team_size());
    }
    return team_sum(s_, sum);
  }

 private:
  NATTEN_DEVICE int first_element(int pack) const {
    return begin_ + ((pack << s_.team_bits) + team_lane(s_)) * kPack;
  }

  const Schedule& s_;
  const Vectors& tensor_;
  int begin_;
  const T* row_ = nullptr;
  W at_[kLaneElements] = {};
};

}  // namespace natten::cuda::simt
