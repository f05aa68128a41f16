// Types and functions that every kernel can use. `real` is float or double.

struct float16 {
  unsigned short bits;
  float16() = default;
  __device__ explicit float16(float value) : bits(float_to_float16(value)) {}
  __device__ operator float() const { return float16_to_float(bits); }
};

struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float value) : bits(floats_to_bfloat16(value, 0)) {}
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// N neighbours that move in as few accesses as possible. Their address must be aligned to suit.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int BYTES> struct Bits { using type = uint4; };
template <> struct Bits<8> { using type = uint2; };
template <> struct Bits<4> { using type = unsigned; };
template <> struct Bits<2> { using type = unsigned short; };
template <> struct Bits<1> { using type = unsigned char; };

template <typename T, int N>
__device__ inline void copy_pack(void* target, const void* source) {
  using Word = typename Bits<sizeof(T) * N>::type;
#pragma unroll
  for (int i = 0; i < sizeof(T) * N / sizeof(Word); ++i)
    static_cast<Word*>(target)[i] = static_cast<const Word*>(source)[i];
}

template <int N, typename T>
__device__ inline Pack<T, N> load_pack(const T* source) {
  Pack<T, N> pack;
  copy_pack<T, N>(&pack, source);
  return pack;
}

template <typename T, int N>
__device__ inline T lane_of(const Pack<T, N>& pack, int lane) { return pack.at[lane]; }

// One instruction on the word that holds the lane, where a conversion of its half takes two.
template <int N>
__device__ inline float lane_of(const Pack<bfloat16, N>& pack, int lane) {
  if constexpr (N == 1) {
    return pack.at[0];
  } else {
    unsigned pair;
    memcpy(&pair, pack.at + lane / 2 * 2, sizeof pair);
    return __uint_as_float(lane % 2 ? pair & 0xffff0000u : pair << 16);
  }
}

// As load_pack, for 16 bytes that the cache should drop first.
template <int N, typename T>
__device__ inline Pack<T, N> stream_pack(const T* source) {
  Pack<T, N> pack;
  *reinterpret_cast<uint4*>(&pack) = __ldcs(reinterpret_cast<const uint4*>(source));
  return pack;
}

template <int N, typename T, typename Index>
__device__ inline Pack<T, N> gather_pack(const T* source, Index step) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = source[i * step];
  return pack;
}

template <typename T, int N, typename Value>
__device__ inline void store_pack(T* target, const Value (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = T(values[i]);
  copy_pack<T, N>(target, &pack);
}

template <int N, typename Value>
__device__ inline void store_pack(bfloat16* target, const Value (&values)[N]) {
  if constexpr (N == 1) {
    *target = bfloat16(values[0]);
  } else {
    Pack<unsigned, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2) pairs.at[i / 2] = floats_to_bfloat16(values[i], values[i + 1]);
    copy_pack<unsigned, N / 2>(target, &pairs);
  }
}

template <typename T, int N, typename Value, typename Index>
__device__ inline void scatter_pack(T* target, const Value (&values)[N], Index step) {
#pragma unroll
  for (int i = 0; i < N; ++i) target[i * step] = T(values[i]);
}

// The first `count` of N elements, which can move together if they are all there and PACKED.
template <int N, bool PACKED, typename T, typename Index>
__device__ inline Pack<T, N> load_some(const T* source, Index step, int count) {
  if (PACKED && count == N) return load_pack<N>(source);
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = source[(i < count ? i : 0) * step];
  return pack;
}

template <bool PACKED, typename T, int N, typename Value, typename Index>
__device__ inline void store_some(T* target, const Value (&values)[N], Index step, int count) {
  if (PACKED && count == N) return store_pack(target, values);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count) target[i * step] = T(values[i]);
}

// Addresses and numbers, passed to a kernel by value.
template <int N>
struct Words {
  unsigned long long at[N ? N : 1];
};

template <typename T>
__device__ inline T word_as(unsigned long long word) {
  T value;
  memcpy(&value, &word, sizeof(T));
  return value;
}

// A state for reduce_threads.
template <int N>
struct Sums {
  real at[N];
  __device__ void merge(const Sums& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] += other.at[i];
  }
};

// Merges `state` over the threads whose indices differ only in the bits from FIRST up to LAST, both
// powers of two. Every thread of the one-dimensional block must call it. The first of them gets the
// result, and with `everyone` all do. `shared` has one state a thread, and is unused within a warp.
template <int FIRST, int LAST, typename State>
__device__ inline void reduce_threads(State& state, void* shared, bool everyone) {
  constexpr int WORDS = sizeof(State) / 4, STEP = FIRST > 32 ? FIRST : 32;
  unsigned words[WORDS];
  State other;
#pragma unroll
  for (int gap = FIRST; gap < LAST && gap < 32; gap *= 2) {
    memcpy(words, &state, sizeof state);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = __shfl_xor_sync(0xffffffffu, words[i], gap);
    memcpy(&other, words, sizeof other);
    state.merge(other);
  }
  if constexpr (LAST > STEP) {
    // Many warps' results are shared out among a warp's threads, which then merge once more.
    constexpr int PEERS = LAST / STEP, SPARE = STEP / FIRST;
    constexpr int SHARERS = PEERS <= 4 ? 1 : PEERS < SPARE ? PEERS : SPARE;
    unsigned* exchange = static_cast<unsigned*>(shared);
    memcpy(words, &state, sizeof state);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) exchange[i * blockDim.x + threadIdx.x] = words[i];
    __syncthreads();
    if (everyone || threadIdx.x % LAST < STEP) {
      const int own = threadIdx.x / FIRST % SHARERS * STEP + threadIdx.x % STEP;
#pragma unroll
      for (int peer = 0; peer < LAST; peer += SHARERS * STEP) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i)
          words[i] = exchange[i * blockDim.x + threadIdx.x / LAST * LAST + own + peer];
        memcpy(&other, words, sizeof other);
        if (peer) state.merge(other);
        else state = other;
      }
      if constexpr (SHARERS > 1) reduce_threads<FIRST, FIRST * SHARERS>(state, shared, everyone);
    }
    __syncthreads();
  }
}

// True in the last of `blocks` blocks to arrive, which then sees what the others wrote before.
// `arrivals` starts at 0 and ends at 0.
__device__ inline bool last_to_arrive(unsigned* arrivals, unsigned blocks) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && count_arrival(arrivals, blocks - 1) == blocks - 1);
}

// The operators of formulas.
#define NL_UNARY(name) \
  __device__ inline real nl_##name(real x) { return name(x); }
NL_UNARY(exp) NL_UNARY(expm1) NL_UNARY(log) NL_UNARY(log1p) NL_UNARY(sqrt) NL_UNARY(erf)
NL_UNARY(sin) NL_UNARY(cos) NL_UNARY(tan) NL_UNARY(asin) NL_UNARY(acos) NL_UNARY(atan)
NL_UNARY(sinh) NL_UNARY(cosh) NL_UNARY(tanh) NL_UNARY(asinh) NL_UNARY(acosh) NL_UNARY(atanh)
NL_UNARY(floor) NL_UNARY(ceil) NL_UNARY(trunc) NL_UNARY(rint) NL_UNARY(fabs)
__device__ inline real nl_pow(real x, real y) { return pow(x, y); }
__device__ inline real nl_atan2(real y, real x) { return atan2(y, x); }
__device__ inline real nl_fmod(real x, real y) { return fmod(x, y); }
__device__ inline real nl_coarse_tanh(real x) { return coarse_tanh(x); }
__device__ inline real nl_coarse_exp(real x) { return coarse_exp(x); }
__device__ inline real nl_coarse_reciprocal(real x) { return coarse_reciprocal(x); }
__device__ inline real nl_maximum(real a, real b) {
  return sizeof(real) == 4 ? larger_or_nan(a, b) : (a > b) | (a != a) ? a : b;
}
__device__ inline real nl_minimum(real a, real b) { return -nl_maximum(-a, -b); }
__device__ inline float nl_per_count(float n) { return coarse_reciprocal(n); }
__device__ inline double nl_per_count(double n) { return 1 / n; }
__device__ inline float nl_rounded_mul(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double nl_rounded_mul(double a, double b) { return __dmul_rn(a, b); }

// A value as it would be read back from an array of that type.
#define nl_as_bfloat16(x) __uint_as_float(floats_to_bfloat16(0, x))
#define nl_as_float16(x) float(float16(x))
#define nl_as_float32 (float)
#define nl_as_int8 (signed char)
#define nl_as_int16 (short)
#define nl_as_int32 (int)
#define nl_as_uint8 (unsigned char)
#define nl_as_uint16 (unsigned short)
#define nl_as_uint32 (unsigned)

__device__ inline long long nl_floordiv(long long a, long long b) {
  if (b == 0 || b == -1) return b ? 0ull - a : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

__device__ inline long long nl_shift_left(long long a, long long bits) {
  return bits < 0 || bits > 63 ? 0 : (long long)((unsigned long long)a << bits);
}

__device__ inline long long nl_shift_right(long long a, long long bits) {
  return a >> (bits < 0 || bits > 63 ? 63 : bits);
}

__device__ inline long long nl_philox(long long key, long long draw, long long index) {
  unsigned k0 = key, k1 = key >> 32, c0 = index, c1 = index >> 32, c2 = draw, c3 = draw >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint2 first = wide_product(0xD2511F53u, c0), second = wide_product(0xCD9E8D57u, c2);
    c0 = second.y ^ c1 ^ k0, c1 = second.x;
    c2 = first.y ^ c3 ^ k1, c3 = first.x;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return c0;
}

__device__ inline long long nl_checked(long long index, long long low, long long high,
                                       long long code, long long* fault) {
  if (index >= low && index < high) return index;
  fault[1] = index, fault[2] = low, fault[3] = high, fault[0] = code;
  return low;
}
