// Just enough of CUDA to run a kernel's source on one CPU thread. It replaces intrinsics.cuh.
// A block's threads are coroutines that give way at each barrier and shuffle.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <deque>
#include <utility>

#define __device__
#define __global__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static

struct dim3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;

template <typename To, typename From> To bit_cast(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(unsigned x) { return bit_cast<float>(x); }
inline float __int_as_float(int x) { return bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return bit_cast<int>(x); }
inline long long __double_as_longlong(double x) { return bit_cast<long long>(x); }
inline float float16_to_float(unsigned short bits) { return bit_cast<_Float16>(bits); }
inline unsigned short float_to_float16(float x) { return bit_cast<unsigned short>(_Float16(x)); }
inline unsigned to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
inline unsigned floats_to_bfloat16(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
inline float coarse_reciprocal(float x) { return flushed(1 / x); }
inline uint2 wide_product(unsigned a, unsigned b) { return bit_cast<uint2>(1ull * a * b); }
inline float coarse_exp(float x) { return flushed(expf(x)); }
inline float larger_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float coarse_tanh(float x) { return tanhf(x); }
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline float coarse_exp2(float x) { return exp2f(x); }
inline float __fsub_rn(float a, float b) { return a - b; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a > b ? a : b; }
template <typename T> T __ldcs(const T* at) { return *at; }
template <typename T> T __ldg(const T* at) { return *at; }
template <typename T> T atomicAdd(T* at, T x) { const T old = *at; *at += x; return old; }
template <typename T> T atomicMax(T* at, T x) { const T old = *at; *at = max(old, x); return old; }
template <typename T> T atomicMin(T* at, T x) { const T old = *at; *at = min(old, x); return old; }
inline unsigned atomicInc(unsigned* at, unsigned top) { const unsigned old = *at; *at = old >= top ? 0 : old + 1; return old; }
inline void __threadfence() {}
inline unsigned count_arrival(unsigned* at, unsigned last) { return atomicInc(at, last); }

namespace emulator {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
struct Barrier { int members, arrived, round; };
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
// A thread starts from a context, and then jumps, which takes no system call.
static ucontext_t start;
static jmp_buf scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static bool started[MOST_THREADS], finished[MOST_THREADS];
static char* dynamic_bytes;
static unsigned long long mailboxes[MOST_THREADS];
static int current, vote;
static void (*body)();
static void** arguments;

inline void release_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.members) barrier.arrived = 0, ++barrier.round;
}

inline void wait(Barrier& barrier) {
  const int round = barrier.round;
  ++barrier.arrived;
  release_if_full(barrier);
  while (barrier.round == round)
    if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}

inline void enter(int thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
}

inline void thread_main() {
  body();
  finished[current] = true;
  --block_barrier.members, --warp_barriers[current / 32].members;
  release_if_full(block_barrier), release_if_full(warp_barriers[current / 32]);
  _longjmp(scheduler, 1);
}

inline void resume(int thread) {
  enter(thread);
  if (_setjmp(scheduler)) return;
  if (std::exchange(started[thread], true)) _longjmp(threads[thread], 1);
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[thread];
  start.uc_stack.ss_size = STACK_BYTES;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

inline void run_block(int count, bool cooperates) {
  if (!cooperates) {
    for (int thread = 0; thread < count; ++thread) enter(thread), body();
    return;
  }
  block_barrier = {count, 0, 0};
  for (int thread = 0; thread < count; ++thread) {
    warp_barriers[thread / 32] = {thread % 32 + 1, 0, 0};
    started[thread] = finished[thread] = false;
  }
  while (block_barrier.members)
    for (int thread = 0; thread < count; ++thread)
      if (!finished[thread]) resume(thread);
}

template <typename... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}
template <typename... Parameters>
void call(void (*kernel)(Parameters...)) { call(kernel, std::index_sequence_for<Parameters...>()); }

template <typename T>
T exchange(T value, int lane) {
  memcpy(&mailboxes[current], &value, sizeof value);
  wait(warp_barriers[current / 32]);
  if (lane >= 0 && lane < 32) memcpy(&value, &mailboxes[current / 32 * 32 + lane], sizeof value);
  wait(warp_barriers[current / 32]);
  return value;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier); }
inline void __syncwarp() { emulator::wait(emulator::warp_barriers[emulator::current / 32]); }
inline int __syncthreads_or(int flag) {
  emulator::vote = 0, __syncthreads();
  emulator::vote |= flag, __syncthreads();
  const int result = emulator::vote;
  return __syncthreads(), result;
}
inline unsigned __ballot_sync(unsigned, int flag) {
  using namespace emulator;
  unsigned lanes = 0;
  mailboxes[current] = flag != 0, __syncwarp();
  for (int lane = 0; lane < 32; ++lane) lanes |= mailboxes[current / 32 * 32 + lane] << lane;
  return __syncwarp(), lanes;
}
template <typename T> T __shfl_sync(unsigned, T x, int lane) { return emulator::exchange(x, lane); }
template <typename T> T __shfl_xor_sync(unsigned, T x, int gap) { return emulator::exchange(x, emulator::current % 32 ^ gap); }
template <typename T> T __shfl_up_sync(unsigned, T x, int gap) { return emulator::exchange(x, emulator::current % 32 - gap); }
template <typename T> T __shfl_down_sync(unsigned, T x, int gap) { return emulator::exchange(x, emulator::current % 32 + gap); }

#define EMULATE(kernel)                                                                   \
  extern "C" void launch(dim3* grid, dim3* block, void** arguments, int cooperates,       \
                         char* shared, int shared_bytes) {                                \
    emulator::dynamic_bytes = shared;                                                     \
    gridDim = *grid, blockDim = *block, emulator::arguments = arguments;                  \
    emulator::body = [] { emulator::call(kernel); };                                      \
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)                            \
      for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)                          \
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)                        \
          memset(shared, 0xFF, shared_bytes),                                             \
          emulator::run_block(blockDim.x * blockDim.y * blockDim.z, cooperates);          \
  }
