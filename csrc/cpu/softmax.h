// The steps of the softmax that the forward and the backward share.
#pragma once

#include "bias.h"
#include "elementary.h"

namespace natten {

// An `adjust` for mask_logits.
struct Unchanged {
  template <typename V>
  NATTEN_INLINE V operator()(V logit) const {
    return logit;
  }
};

template <bool Biased, typename T, typename Adjust>
NATTEN_INLINE Vec<T> mask_rows(const Tile<T>& tile, const Reach& reach, int lane,
                               const RelativeTable<T>& bias, T* logits, Adjust adjust) {
  const int64_t queries = tile.queries, row_size = reach.box[2].size() * queries;
  const Box box = reach.box;
  const Vec<T> masked = splat(-kInfinity<T>);
  // With the sign bits flipped, one signed comparison tests both ends of a window.
  constexpr auto kSign = std::make_unsigned_t<Int<T>>(1) << (8 * sizeof(T) - 1);
  const Mask<T> start = load(tile.sides[2]->start + lane), end = load(tile.sides[2]->end + lane);
  const Bits<T> first_position = (Bits<T>)(Int<T>(box[2].begin - tile.keys[2].begin) - start) ^ kSign;
  Vec<T> largest = masked;
  T* place = logits;
  for (int64_t z = box[0].begin; z < box[0].end; ++z) {
    const Mask<T> lengths = (end - start) & (start < end) & tile.sides[0]->attending(lane, {z, z + 1});
    const T* added = Biased ? bias.row(tile, z, box[1].begin, box[2].begin) + lane : nullptr;
    for (int64_t y = box[1].begin; y < box[1].end; ++y, place += row_size) {
      const Mask<T> limit =
          (Mask<T>)((Bits<T>)(lengths & tile.sides[1]->attending(lane, {y, y + 1})) ^ kSign);
      const T* row = Biased ? added + (y - box[1].begin) * bias.row_stride() : nullptr;
      Bits<T> position = first_position;
      Vec<T> row_largest = masked;
      for (int64_t i = 0; i < row_size; i += queries, position += 1) {
        const Vec<T> logit = adjust(Biased ? load(place + i) + load(row + i) : load(place + i));
        const Vec<T> kept = (Mask<T>)position < limit ? logit : masked;
        row_largest = larger(kept, row_largest);
        store(place + i, kept);
      }
      largest = larger(row_largest, largest);
    }
  }
  return largest;
}

// The same when nothing is masked and there is no bias.
template <typename T, typename Adjust>
NATTEN_INLINE Vec<T> adjust_all(T* logits, int64_t keys, int64_t queries, Adjust adjust) {
  Vec<T> largest = splat(-kInfinity<T>);
  for (T* end = logits + keys * queries; logits < end; logits += kTogether * queries) {
    Vec<T> some[kTogether];
    NATTEN_UNROLL
    for (int i = 0; i < kTogether; ++i) some[i] = adjust(load(logits + i * queries));
    NATTEN_UNROLL
    for (int i = 0; i < kTogether; ++i)
      if (!std::is_same_v<Adjust, Unchanged>) store(logits + i * queries, some[i]);
    largest = larger(larger(larger(some[0], some[1]), larger(some[2], some[3])), largest);
  }
  return largest;
}

// For one vector of lanes: adds the bias to a chunk's products, applies `adjust`, puts -inf outside
// the windows and in the keys that pad the chunk to a multiple of kTogether, and returns the largest.
template <typename T, typename Adjust>
NATTEN_INLINE Vec<T> mask_logits(const Tile<T>& tile, const Reach& reach, int lane,
                                 const RelativeTable<T>& bias, T* logits, Adjust adjust) {
  const unsigned keys = reach.rows * reach.box[2].size();
  for (unsigned key = keys; key % kTogether; ++key) store(logits + key * tile.queries, splat(-kInfinity<T>));
  if (!bias.present() && tile.attends_to_all(reach.box))
    return adjust_all(logits, keys, tile.queries, adjust);
  return bias.present() ? mask_rows<true>(tile, reach, lane, bias, logits, adjust)
                        : mask_rows<false>(tile, reach, lane, bias, logits, adjust);
}

}  // namespace natten
