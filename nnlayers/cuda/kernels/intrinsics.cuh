// What needs NVIDIA's compiler. It stands in for CUDA's headers, which are slow to compile.
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

__device__ inline float float16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Both values rounded to bfloat16, the first in the low half.
__device__ inline unsigned floats_to_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  const auto rounded = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

// atomicInc that also publishes this block's earlier writes, and sees those of earlier callers.
__device__ inline unsigned count_arrival(unsigned* arrivals, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(arrivals), "r"(last) : "memory");
  return before;
}

// Four atomic additions to an aligned vector of floats. It needs sm_90.
template <typename Sum, typename T>
__device__ inline void add_four(Sum* target, const T* terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(__cvta_generic_to_global(target)), "f"(float(terms[0])), "f"(float(terms[1])),
                  "f"(float(terms[2])), "f"(float(terms[3])) : "memory");
}

// Starts to bring the address into the L2 cache. It must be that of an element.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(address)));
}

// The low word and the high one. A product of 64-bit operands would take a second instruction.
__device__ inline uint2 wide_product(unsigned a, unsigned b) {
  uint2 words;
  asm("{ .reg .u64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p; }"
      : "=r"(words.x), "=r"(words.y) : "r"(a), "r"(b));
  return words;
}

// Right to 11 bits, which is enough for a result stored as bfloat16.
__device__ inline float coarse_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within two units in the last place.
__device__ inline float coarse_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Right to about 18 bits, and 0 in place of a subnormal number.
__device__ inline float coarse_exp(float x) { return coarse_exp2(x * 1.442695041f); }

__device__ inline float larger_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
#else
  return (a > b) | (a != a) ? a : b;
#endif
}

// Within one unit in the last place, and exact for powers of two.
__device__ inline float coarse_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
