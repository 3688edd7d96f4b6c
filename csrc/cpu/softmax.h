// The softmax and its derivative. The cheap steps are done on dot products while those are still in
// registers, where the next products hide them. Only the exponential takes a pass of its own.
#pragma once

#include "bias.h"
#include "elementary.h"

namespace natten {

// A number per lane: there is none, it is subtracted from the logits, or it is raised to the largest of them.
enum class PerLane { none, subtracted, largest };

// Adds the bias and puts -inf outside the windows.
template <typename T, PerLane Number>
struct ToLogits {
  TableEntries<T> bias;
  T* per_lane = nullptr;

  template <int Keys>
  NATTEN_INLINE void operator()(const Chunk& chunk, const KeyRun& run, Vec<T> (&products)[Keys],
                                T* logits) const {
    if (bias.present()) {
      const T* entries = bias.of(run);
      NATTEN_UNROLL
      for (int k = 0; k < Keys; ++k) products[k] += load(entries + k * kLanes<T>);
    }
    Vec<T> number = Number == PerLane::none ? Vec<T>{} : load(per_lane + run.lane);
    NATTEN_UNROLL
    for (int k = 0; k < Keys; ++k) {
      const Vec<T> logit = Number == PerLane::subtracted ? products[k] - number : products[k];
      const Vec<T> kept = choose<T>(chunk.attending<T>(run, k), logit, splat(-kInfinity<T>));
      store(logits + k * kLanes<T>, kept);
      if constexpr (Number == PerLane::largest) number = larger(kept, number);
    }
    if constexpr (Number == PerLane::largest) store(per_lane + run.lane, number);
  }
};

// Turns the gradients of the weights into those of the logits, zero outside the windows.
template <typename T>
struct ToLogitGradients {
  TableEntries<T> grad_bias;  // if present, they are added to it
  const T* weights;
  const T* baseline;  // per lane, what the derivative takes from each weight's gradient

  template <int Keys>
  NATTEN_INLINE void operator()(const Chunk& chunk, const KeyRun& run, Vec<T> (&products)[Keys],
                                T* grads) const {
    const T* weight = weights + place_of<T>(run.key, run.lane);
    const Vec<T> taken = load(baseline + run.lane);
    NATTEN_UNROLL
    for (int k = 0; k < Keys; ++k) {
      const Vec<T> grad = (products[k] - taken) * load(weight + k * kLanes<T>);
      store(grads + k * kLanes<T>, products[k] = (Vec<T>)((Mask<T>)grad & chunk.attending<T>(run, k)));
    }
    if (!grad_bias.present()) return;
    T* entries = grad_bias.of(run);
    NATTEN_UNROLL
    for (int k = 0; k < Keys; ++k)
      store(entries + k * kLanes<T>, load(entries + k * kLanes<T>) + products[k]);
  }
};

// For one vector of lanes, replaces each logit with exp(shifted(logit)), and returns their sum.
template <Exponents Arguments, typename T, typename Shifted>
NATTEN_INLINE Vec<T> weigh_logits(const Chunk& chunk, int lane, T* logits, Shifted shifted,
                                  PrefetchQueue& prefetch) {
  const Span rows = chunk.reach<T>(lane);
  T* const end = logits + place_of<T>(rows.end * chunk.width, lane);
  NATTEN_UNROLL
  for (int i = 0; i < kTogether - 1; ++i) store(end + i * kLanes<T>, splat(-kInfinity<T>));
  PrefetchQueue::Pace pace(prefetch);
  Vec<T> sum = {};
  for (T* place = logits + place_of<T>(rows.begin * chunk.width, lane); place < end;
       place += kTogether * kLanes<T>) {
    pace.step();
    Vec<T> some[kTogether];
    NATTEN_UNROLL
    for (int i = 0; i < kTogether; ++i) some[i] = shifted(load(place + i * kLanes<T>));
    exponentiate<T, Arguments>(some);
    NATTEN_UNROLL
    for (int i = 0; i < kTogether; ++i) store(place + i * kLanes<T>, some[i]);
    static_assert(kTogether == 4);
    sum += (some[0] + some[1]) + (some[2] + some[3]);
  }
  return sum;
}

}  // namespace natten
