// Moves tiles between global and shared memory. A tile has one row of D 16-bit elements per token.
#pragma once

#include "windows.h"

namespace natten::cuda::tensor {

template <int D>
constexpr uint32_t tile_bytes(int rows) {
  return rows * D * 2;
}

// Swizzled, so that one chunk of eight consecutive rows lies in all 32 banks.
template <int D>
NATTEN_DEVICE uint32_t chunk_offset(uint32_t row, uint32_t chunk) {
  return row * D * 2 + 16 * (chunk ^ (D == 32 ? row >> 1 & 3 : row & 7));
}

// Tests a token's three coordinates against the size of a box with one addition.
class Bounds {
 public:
  NATTEN_DEVICE Bounds(const Box& box, const Cursor& cursor) {
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) headroom_ += (128 - clamp(box.size[a] - cursor.at[a], 128)) << 8 * a;
  }

  NATTEN_DEVICE bool contain(uint32_t place) const { return ((headroom_ + place) & 0x808080) == 0; }

 private:
  uint32_t headroom_ = 0;
};

// One thread's part in copying the tiles of a box.
template <int D, int Tokens, bool OfPartners>
class TileCopier {
 public:
  NATTEN_DEVICE TileCopier(const Plan& plan, const Operand& operand, const Item& item, const Box& box)
      : shape_(OfPartners ? plan.partners : plan.owners), operand_(operand), batch_(item.batch) {
    const int token = OfPartners ? partner_in_row(row()) : row();
    place_ = shape_.place(token);
    offset_ = shape_.offset(token, operand.step) + chunk();
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a)
      offset_ += item.group[a] * operand.token_step[a] + box.begin[a] * operand.step[a];
  }

  // Whatever lies outside the box or past the head dim becomes zero.
  NATTEN_DEVICE void start_load(uint32_t tile, uint32_t head, const Box& box,
                                const Cursor& cursor = {}) const {
    for_each_chunk(tile, head, box, cursor, [](uint32_t shared, const Chunk* global, bool valid) {
      copy_async(shared, global, valid);
    });
  }

  NATTEN_DEVICE void store(uint32_t tile, uint32_t head, const Box& box) const {
    for_each_chunk(tile, head, box, {}, [](uint32_t shared, Chunk* global, bool valid) {
      const Chunk chunk = load_shared<Chunk>(shared);
      if (valid) store_global(global, chunk);
    });
  }

 private:
  static constexpr int kChunks = D / 8, kRowsPerPass = kThreads / kChunks;
  static_assert(Tokens / kRowsPerPass <= kMaxPasses);

  static NATTEN_DEVICE uint32_t row() { return thread_index() / kChunks; }
  static NATTEN_DEVICE uint32_t chunk() { return thread_index() % kChunks; }

  template <typename Visit>
  NATTEN_DEVICE void for_each_chunk(uint32_t tile, uint32_t head, const Box& box, const Cursor& cursor,
                                    Visit visit) const {
    Chunk* const data = operand_.data + (batch_ * operand_.batch + head * operand_.head);
    const uint32_t shared = tile + chunk_offset<D>(row(), chunk());
    const uint32_t offset = offset_ + cursor.offset(operand_.step);
    const Bounds bounds(box, cursor);
    NATTEN_UNROLL
    for (int pass = 0; pass < Tokens / kRowsPerPass; ++pass) {
      const bool valid = bounds.contain(place_ + shape_.pass_place[pass]) & (chunk() < operand_.chunks);
      visit(shared + pass * kRowsPerPass * D * 2, data + (offset + operand_.pass_offset[pass]), valid);
    }
  }

  const TileShape& shape_;
  const Operand& operand_;
  uint32_t batch_, place_, offset_;
};

template <int D, int Tokens = kPartners>
using OwnerCopier = TileCopier<D, Tokens, false>;

template <int D>
using PartnerCopier = TileCopier<D, kPartners, true>;

}  // namespace natten::cuda::tensor
