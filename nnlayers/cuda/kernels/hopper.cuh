// What Hopper adds: barriers in shared memory, the copy engine, and a warpgroup's tensor cores.
// A warpgroup is four warps. Addresses in shared memory are those that `shared_address` gives.

constexpr int GROUP_THREADS = 128;

// A barrier ends a phase once `arrivals` threads have arrived and all expected bytes have landed.
__device__ inline void start_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals));
}

__device__ inline void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

__device__ inline void arrive_expecting(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of a phase. Only its parity counts, so phase -1 has ended from the start.
__device__ inline void wait_for_phase(unsigned barrier, int phase) {
  asm volatile("{ .reg .pred ended;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
               "@!ended bra again; }"
               :: "r"(barrier), "r"(phase & 1) : "memory");
}

// Lets the copy engine and the tensor cores see this thread's writes to shared memory.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// __syncthreads for some whole warps. Each such set has a number of its own, from 1 to 15.
template <int NUMBER, int COUNT>
__device__ inline void sync_some_threads() {
  asm volatile("bar.sync %0, %1;" :: "n"(NUMBER), "n"(COUNT) : "memory");
}

// A warpgroup gives registers to the others in its block, or waits to take some.
template <int BEFORE, int AFTER>
__device__ inline void trade_registers() {
  if constexpr (AFTER < BEFORE) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(AFTER));
  if constexpr (AFTER > BEFORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(AFTER));
}

// An array and the size of its boxes, as the driver encodes them.
struct alignas(64) TensorMap {
  unsigned long long words[16];
};

#define NL_FETCH(mode) "cp.async.bulk.tensor." mode ".shared::cluster.global.mbarrier::complete_tx::bytes "

// Starts to copy the box at (x, y, z), and counts its bytes at `barrier`.
__device__ inline void fetch_box(unsigned target, const TensorMap& map, unsigned barrier,
                                 int x, int y, int z) {
  asm volatile(NL_FETCH("3d") "[%0], [%1, {%3, %4, %5}], [%2];"
               :: "r"(target), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}

// The same for one tap of the windows from the one at `start` on. Both are given as z, y and x.
template <bool HAS_DEPTH>
__device__ inline void fetch_pixels(unsigned target, const TensorMap& map, unsigned barrier,
                                    int channel, int image, const int (&start)[3],
                                    const unsigned short (&shift)[3]) {
  if constexpr (HAS_DEPTH)
    asm volatile(NL_FETCH("5d.im2col") "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
                 :: "r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(start[2]), "r"(start[1]),
                    "r"(start[0]), "r"(image), "h"(shift[2]), "h"(shift[1]), "h"(shift[0]) : "memory");
  else
    asm volatile(NL_FETCH("4d.im2col") "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 :: "r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(start[2]), "r"(start[1]),
                    "r"(image), "h"(shift[2]), "h"(shift[1]) : "memory");
}

// How wgmma finds swizzled lines of 128 bytes. Adding n moves it by 16 * n bytes. Where the lines
// run across k, each further 128 bytes of them lie `box_bytes` on.
__device__ inline unsigned long long matrix_at(unsigned address, unsigned box_bytes) {
  constexpr unsigned long long EIGHT_LINES = 1024 / 16, SWIZZLED = 1;
  return (address & 0x3ffff) / 16 | box_bytes / 16 << 16 | EIGHT_LINES << 32 | SWIZZLED << 62;
}

__device__ inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warpgroup's commits but the last PENDING.
template <int PENDING>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums above the wait for them.
template <int N>
__device__ inline void pin(float (&sums)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4]) :: "memory");
}
