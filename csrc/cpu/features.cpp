// Which instruction sets this CPU and its operating system support. Part of the generic library.
#include <cstdint>
#include <cstring>

#include "export.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {

struct Features {
  bool neon = false, avx2 = false, avx512 = false, avx512bf16 = false, amx = false;
};

#if defined(__x86_64__)
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

Features detect() {
  Features features;
  const Leaf basic(1, 0), extended(7, 0);
  if (!has_all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return features;
  unsigned saved, high;  // the registers that the operating system saves
  asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6, kBFloat16 = 1 << 5, kAmxTiles = 1 << 24;
  features.avx2 = has_all(saved, kYmmState) && has_all(extended.ebx, bit_AVX2 | bit_BMI | bit_BMI2);
  features.avx512 = features.avx2 && has_all(saved, kZmmState) &&
                    has_all(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  features.avx512bf16 = features.avx512 && extended.eax >= 1 && has_all(Leaf(7, 1).eax, kBFloat16);
  features.amx = has_all(extended.edx, kAmxTiles);
  return features;
}
#else
Features detect() {
  Features features;
#if defined(__aarch64__)
  features.neon = true;
#endif
  return features;
}
#endif

}  // namespace

NATTEN_EXPORT bool natten_cpu_supports(const char* instruction_set) {
  const Features features = detect();
  const auto is = [&](const char* name) { return std::strcmp(instruction_set, name) == 0; };
  return is("generic") || (is("neon") && features.neon) || (is("avx2") && features.avx2) ||
         (is("avx512") && features.avx512) || (is("avx512bf16") && features.avx512bf16) ||
         (is("amx") && features.amx);
}
