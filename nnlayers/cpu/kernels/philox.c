// y[i] = nl_philox(key, draw, first + i), for `count` values of i. Each word lies in the low half
// of a 64-bit lane, where one instruction gives both halves of its product.
#include "task.h"

#define LANES (VECTOR_BYTES / 8)
// So many independent vectors hide the latency of a round.
#define CHAINS 3
#define FOR_CHAINS(j) UNROLLED for (int j = 0; j < CHAINS; j++)
typedef unsigned long long lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef unsigned words __attribute__((vector_size(VECTOR_BYTES / 2)));

// The low halves of `a` times `factor`, whose high halves are zero.
INLINE lanes wide_product(lanes a, lanes factor) {
#ifdef __AVX2__  // GCC would multiply all 64 bits.
  lanes product;
  __asm__("vpmuludq %2, %1, %0" : "=v"(product) : "v"(a), "v"(factor));
  return product;
#else
  return (a & 0xffffffff) * factor;
#endif
}

TASK(draw) {
  const unsigned long long *range = arrays[0], first = range[0];
  const unsigned long long key = *(const long long *)arrays[1], draw = *(const long long *)arrays[2];
  const long count = range[1];
  unsigned *y = arrays[3];
  const lanes zero = {0};
  lanes steps, keys[10][2];
  for (int i = 0; i < LANES; i++) steps[i] = i;
  for (unsigned round = 0; round < 10; round++) {
    keys[round][0] = zero + (key + round * 0x9E3779B9);
    keys[round][1] = zero + ((key >> 32) + round * 0xBB67AE85);
  }
  FOR_SHARE(item, CEIL_DIV(count, CHAINS * LANES)) {
    const long start = item * CHAINS * LANES;
    lanes c0[CHAINS], c1[CHAINS], c2[CHAINS], c3[CHAINS];
    FOR_CHAINS(j) {
      c0[j] = steps + (first + start + j * LANES), c1[j] = c0[j] >> 32;
      c2[j] = zero + draw, c3[j] = zero + (draw >> 32);
    }
    UNROLLED for (int round = 0; round < 10; round++) FOR_CHAINS(j) {
      const lanes a = wide_product(c0[j], zero + 0xD2511F53);
      const lanes b = wide_product(c2[j], zero + 0xCD9E8D57);
      c0[j] = b >> 32 ^ c1[j] ^ keys[round][0], c1[j] = b;
      c2[j] = a >> 32 ^ c3[j] ^ keys[round][1], c3[j] = a;
    }
    words drawn[CHAINS];
    FOR_CHAINS(j) drawn[j] = __builtin_convertvector(c0[j], words);
    if (start + CHAINS * LANES <= count) copy_bytes(y + start, drawn, sizeof drawn);
    else copy_bytes(y + start, drawn, (count - start) * sizeof *y);
  }
}
