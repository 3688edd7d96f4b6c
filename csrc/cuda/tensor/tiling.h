// Chooses the shapes of the owners' and the partners' tiles by an estimate of their cost.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "plan.h"

namespace natten::cuda::tensor {

// The logarithms of a tile's extents.
using TileBits = std::array<int, 3>;

enum class BiasUse { none, added, differentiated };

struct Tiling {
  TileBits owners, partners;
  float cost;
};

class TilingSearch {
 public:
  TilingSearch(const Problem& problem, Owner side) {
    for (int a = 0; a < 3; ++a) {
      const DilatedAxis axis = dilated(problem.axes[a]);
      length_[a] = axis.length(0);
      for (int bits = 0; bits <= kMaxBits; ++bits) {
        const int first = (length_[a] - 1) / 2 >> bits << bits;
        const int last = std::min(first + (1 << bits), length_[a]) - 1;
        reach_[a][bits] = axis.partners(side, 0, last).end - axis.partners(side, 0, first).begin;
      }
    }
  }

  Tiling best(int owner_bits, BiasUse bias) const {
    Tiling best{{}, {}, std::numeric_limits<float>::infinity()};
    for_each_shape(owner_bits, [&](const TileBits& owners) {
      for_each_shape(kPartnerBits, [&](const TileBits& partners) {
        if (bias != BiasUse::none && partners[2] < kBiasRunBits) return;
        if (bias == BiasUse::differentiated && lanes_share_bias_entries(owners, partners)) return;
        const float estimate = cost(owner_bits, owners, partners);
        if (estimate < best.cost) best = {owners, partners, estimate};
      });
    });
    return best;
  }

 private:
  static constexpr int kMaxBits = 7;

  static int tiles_over(int length, int bits) { return ((length - 1) >> bits) + 1; }

  // The shape of a tile's first 2^bits tokens.
  static TileBits first_tokens(const TileBits& tile, int bits) {
    const int last = std::min(tile[2], bits), middle = std::min(tile[1], bits - last);
    return {bits - last - middle, middle, last};
  }

  // The lanes of a warp differ in the lowest three bits of the owner and the highest two of the partner.
  // Their differences are distinct unless those bits meet on an axis; with equal shapes they never do.
  static bool lanes_share_bias_entries(const TileBits& owners, const TileBits& partners) {
    const TileBits across_lanes = first_tokens(owners, 3),
                   within_lane = first_tokens(partners, kPartnerBits - 2);
    for (int a = 0; a < 3; ++a) {
      if (partners[a] > within_lane[a] && across_lanes[a] > within_lane[a]) return true;
    }
    return false;
  }

  // Longest last axis first, so that it wins ties.
  template <typename Visit>
  void for_each_shape(int bits, Visit visit) const {
    const auto useful = [&](int axis, int b) { return b == 0 || length_[axis] > 1 << (b - 1); };
    for (int first = 0; first <= bits && useful(0, first); ++first) {
      for (int middle = 0; first + middle <= bits && useful(1, middle); ++middle) {
        visit(TileBits{first, middle, bits - first - middle});
      }
    }
  }

  // In steps of a 64 by 64 tile. The weights are estimates from instruction counts, not timings.
  float cost(int owner_bits, const TileBits& owners, const TileBits& partners) const {
    const TileBits warp = first_tokens(owners, owner_bits - 2);
    float tiles = 1, copied = 1, multiplied = 1;
    for (int a = 0; a < 3; ++a) {
      const int steps = tiles_over(reach_[a][owners[a]], partners[a]);
      // A warp skips the steps that miss its own windows, which begin at a multiple of its extent.
      const int grain = std::min(warp[a], partners[a]);
      const float met = 1 + float(tiles_over(reach_[a][warp[a]], grain) - 1) / (1 << (partners[a] - grain));
      tiles *= tiles_over(length_[a], owners[a]);
      copied *= steps;
      multiplied *= std::min<float>(met, steps);
    }
    return owner_bits == kPartnerBits ? tiles * (1.0f + 0.3f * copied + 0.7f * multiplied)
                                      : tiles * (2.5f + 0.35f * copied + 1.2f * multiplied);
  }

  int length_[3];
  int reach_[3][kMaxBits + 1];  // the partners of a tile in the middle of the axis
};

}  // namespace natten::cuda::tensor
