// A warp's tensor-core instructions and asynchronous copies, from sm_80 on. The tests' emulator
// has a twin of each. Below, `group` is lane / 4 and `member` is lane % 4.

// The `shared_bytes` that the kernel was launched with.
__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_bytes[];
  return dynamic_bytes;
}

__device__ inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Starts to copy 16 aligned bytes to shared memory. Unless `exists`, it reads none and writes zeros.
__device__ inline void copy_async(void* target, const void* source, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(source), "r"(exists ? 16 : 0) : "memory");
}

__device__ inline void copy_word_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :: "r"(shared_address(target)), "l"(source) : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last PENDING. Other threads then need a barrier.
template <int PENDING>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Four matrices of 8 rows of 16 bytes. Lane 8 * i + r points at row r of matrix i, and words[i]
// gets word `member` of its row `group`.
__device__ inline void load_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row)) : "memory");
}

// The same for 16-bit elements, with each matrix transposed.
__device__ inline void load_matrices_transposed(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row)) : "memory");
}

// c (16, 8) += a (16, k) b (k, 8), where k is 8 words: 16 elements of 16 bits, or 8 floats, which
// are cut to tf32. c[i] is at row group + 8 * (i / 2) and column 2 * member + i % 2. a[i] is word
// member + 4 * (i / 2) of row group + 8 * (i % 2). b0 and b1 are the words member and member + 4
// of column `group`.
template <typename T>
__device__ void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#define NL_MMA(T, shape, type)                                                                  \
  template <>                                                                                   \
  __device__ inline void mma<T>(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                        \
  }
NL_MMA(bfloat16, "m16n8k16", "bf16")
NL_MMA(float16, "m16n8k16", "f16")
NL_MMA(float, "m16n8k8", "tf32")

// The bits of the nearest tf32.
__device__ inline unsigned round_to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Both values rounded to the 16-bit type T, the first in the low half.
template <typename T>
__device__ inline unsigned pack_pair(float low, float high) { return floats_to_bfloat16(low, high); }

template <>
__device__ inline unsigned pack_pair<float16>(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
