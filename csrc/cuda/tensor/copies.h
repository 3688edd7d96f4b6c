// Moves tiles between global and shared memory. A tile has one row of D 16-bit elements per token.
#pragma once

#include "windows.h"

namespace natten::cuda::tensor {

template <int D>
NATTEN_INLINE constexpr uint32_t tile_bytes(int rows) {
  return rows * D * 2;
}

// Swizzled, so that one chunk of eight consecutive rows lies in all 32 banks.
template <int D>
NATTEN_DEVICE uint32_t chunk_offset(uint32_t row, uint32_t chunk) {
  return row * D * 2 + 16 * (chunk ^ (D == 32 ? row >> 1 & 3 : row & 7));
}

// Tests a token's three coordinates against the size of a box with one addition.
// Places count from `origin`, itself a place in the tile at `cursor`.
class Bounds {
 public:
  NATTEN_DEVICE Bounds(const Box& box, const Cursor& cursor, uint32_t origin) : headroom_(origin) {
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) headroom_ += (128 - clamp(box.size[a] - cursor.at[a], 128)) << 8 * a;
  }

  NATTEN_DEVICE bool contain(uint32_t place) const { return ((headroom_ + place) & 0x808080) == 0; }

 private:
  uint32_t headroom_;
};

// A thread copies one chunk of every kRowsPerPass-th row.
template <int D>
struct Passes {
  static constexpr int kChunks = D / 8, kRowsPerPass = kThreads / kChunks;

  static NATTEN_DEVICE uint32_t row() { return thread_index() / kChunks; }
  static NATTEN_DEVICE uint32_t chunk() { return thread_index() % kChunks; }

  static NATTEN_DEVICE uint32_t shared(int pass) {
    return chunk_offset<D>(row(), chunk()) + pass * tile_bytes<D>(kRowsPerPass);
  }

  static NATTEN_DEVICE Chunk* slice(const Operand& operand, const Item& item, uint32_t head) {
    return operand.data + (item.batch * operand.batch + head * operand.head);
  }

  static NATTEN_DEVICE uint32_t in_slice(const Operand& operand, const uint32_t (&tokens)[3]) {
    const uint32_t (&step)[3] = operand.token_step;
    return tokens[0] * step[0] + tokens[1] * step[1] + tokens[2] * step[2];
  }

  static NATTEN_DEVICE Chunk* in_pass(Chunk* first, const Operand& operand, int pass) {
    return reinterpret_cast<Chunk*>(reinterpret_cast<char*>(first) + (pass ? operand.pass_bytes[pass] : 0));
  }

  // The thread's first token, along each axis of the map.
  static NATTEN_DEVICE void locate(uint32_t (&tokens)[3], const Plan& plan, const Item& item, const Box& box,
                                   const TileShape& shape, int token) {
    NATTEN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const uint32_t position = box.begin[a] + shape.coordinate(token, a);
      tokens[a] = item.group[a] + position * plan.axes[a].dilation;
    }
  }
};

// Copies the block's own tile of any tensor. What lies outside the map or past the head dim loads as zero.
template <int D, int Tokens = kPartners>
class OwnerCopier {
  using P = Passes<D>;
  static_assert(Tokens / P::kRowsPerPass <= kMaxPasses);

 public:
  NATTEN_DEVICE OwnerCopier(const Plan& plan, const Item& item)
      : plan_(plan), item_(item), bounds_(item.owners, {}, plan.owners.place(P::row())) {
    P::locate(tokens_, plan, item, item.owners, plan.owners, P::row());
  }

  NATTEN_DEVICE void start_load(uint32_t tile, const Operand& operand) const {
    for_each_chunk(operand, [&](uint32_t shared, const Chunk* global, bool valid) {
      copy_async(tile + shared, global, valid);
    });
  }

  NATTEN_DEVICE void store(uint32_t tile, const Operand& operand) const {
    for_each_chunk(operand, [&](uint32_t shared, Chunk* global, bool valid) {
      if (valid) store_global(global, load_shared<Chunk>(tile + shared));
    });
  }

 private:
  template <typename Visit>
  NATTEN_DEVICE void for_each_chunk(const Operand& operand, Visit visit) const {
    Chunk* const first =
        displace(P::slice(operand, item_, item_.head), P::in_slice(operand, tokens_) + P::chunk());
    NATTEN_UNROLL
    for (int pass = 0; pass < Tokens / P::kRowsPerPass; ++pass) {
      const bool valid = bounds_.contain(plan_.owners.pass_place[pass]) & (P::chunk() < operand.chunks);
      visit(P::shared(pass), P::in_pass(first, operand, pass), valid);
    }
  }

  const Plan& plan_;
  const Item& item_;
  Bounds bounds_;
  uint32_t tokens_[3];
};

// Loads tiles of partners from two tensors, one after the other in shared memory; zeros outside the reach.
// Past the head dim it repeats the last chunk, which meets the owners' zeros or is never stored.
template <int D>
class PartnerCopier {
  using P = Passes<D>;

 public:
  NATTEN_DEVICE PartnerCopier(const Plan& plan, const Operand (&operands)[2], const Item& item, uint32_t head,
                              const Box& reach)
      : plan_(plan),
        operands_(operands),
        reach_(reach),
        place_(plan.partners.place(partner_in_row(P::row()))) {
    uint32_t tokens[3];
    P::locate(tokens, plan, item, reach, plan.partners, partner_in_row(P::row()));
    NATTEN_UNROLL
    for (int i = 0; i < 2; ++i) {
      slices_[i] = P::slice(operands[i], item, head);
      first_[i] = P::in_slice(operands[i], tokens) + clamp(P::chunk(), operands[i].chunks - 1);
    }
  }

  NATTEN_DEVICE void next_head() {
    slices_[0] += operands_[0].head;
    slices_[1] += operands_[1].head;
  }

  NATTEN_DEVICE void start_load(uint32_t tiles, const Cursor& cursor) const {
    const Bounds bounds(reach_, cursor, place_);
    NATTEN_UNROLL
    for (int pass = 0; pass < kPartners / P::kRowsPerPass; ++pass) {
      const bool valid = bounds.contain(plan_.partners.pass_place[pass]);
      NATTEN_UNROLL
      for (int i = 0; i < 2; ++i) {
        Chunk* corner = displace(slices_[i], first_[i] + cursor.offset(operands_[i].step));
        copy_async(tiles + i * tile_bytes<D>(kPartners) + P::shared(pass),
                   P::in_pass(corner, operands_[i], pass), valid);
      }
    }
  }

 private:
  const Plan& plan_;
  const Operand (&operands_)[2];
  const Box& reach_;
  uint32_t place_, first_[2];
  Chunk* slices_[2];  // the same in all threads
};

}  // namespace natten::cuda::tensor
