// The emulator's twin of warp_mma.cuh.

namespace emulator {

struct Copy { void* target; uint4 value; int bytes, group; };
static std::deque<Copy> copies[MOST_THREADS];
static int committed[MOST_THREADS];

// Each lane's `own`, valid until the warp's next call but one.
template <typename T>
const T* from_all_lanes(const T& own) {
  static T posted[2][MOST_THREADS];
  Barrier& barrier = warp_barriers[current / 32];
  T* lanes = posted[barrier.round % 2] + current / 32 * 32;
  lanes[current % 32] = own;
  wait(barrier);
  return lanes;
}

template <typename T>
float element(unsigned word, int position) {
  if constexpr (sizeof(T) == 4) return __uint_as_float(word & 0xffffe000u);
  else return bit_cast<T>((unsigned short)(word >> 16 * position));
}

}  // namespace emulator

inline char* dynamic_shared() { return emulator::dynamic_bytes; }

// The target holds NaN until the wait, so that a missing wait or barrier shows.
inline void copy_async(void* target, const void* source, bool exists = true) {
  using namespace emulator;
  const uint4 value = exists ? *static_cast<const uint4*>(source) : uint4{};
  copies[current].push_back({target, value, 16, committed[current]});
  *static_cast<uint4*>(target) = {~0u, ~0u, ~0u, ~0u};
}

inline void copy_word_async(void* target, const void* source) {
  using namespace emulator;
  copies[current].push_back({target, {*static_cast<const unsigned*>(source)}, 4, committed[current]});
  *static_cast<unsigned*>(target) = ~0u;
}

inline void commit_copies() { ++emulator::committed[emulator::current]; }

template <int PENDING>
void wait_for_copies() {
  using namespace emulator;
  for (auto& own = copies[current]; !own.empty(); own.pop_front()) {
    if (own.front().group >= committed[current] - PENDING) return;
    memcpy(own.front().target, &own.front().value, own.front().bytes);
  }
}

inline void load_matrices(unsigned (&words)[4], const void* row) {
  const int lane = emulator::current % 32;
  const uint4* rows = emulator::from_all_lanes(*static_cast<const uint4*>(row));
  for (int i = 0; i < 4; ++i) words[i] = (&rows[8 * i + lane / 4].x)[lane % 4];
}

inline void load_matrices_transposed(unsigned (&words)[4], const void* row) {
  const int lane = emulator::current % 32;
  const auto* rows = emulator::from_all_lanes(*static_cast<const Pack<unsigned short, 8>*>(row));
  for (int i = 0; i < 4; ++i) {
    const auto* pair = rows + 8 * i + lane % 4 * 2;
    words[i] = pair[0].at[lane / 4] | unsigned(pair[1].at[lane / 4]) << 16;
  }
}

template <typename T>
void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  constexpr int EACH = 4 / sizeof(T);
  struct { float a[2][2 * EACH], b[2 * EACH]; } own;
  for (int k = 0; k < 2 * EACH; ++k) {
    for (int half = 0; half < 2; ++half)
      own.a[half][k] = emulator::element<T>(a[k / EACH * 2 + half], k % EACH);
    own.b[k] = emulator::element<T>(k < EACH ? b0 : b1, k % EACH);
  }
  const int lane = emulator::current % 32;
  const auto* lanes = emulator::from_all_lanes(own);
  for (int i = 0; i < 4; ++i)
    for (int member = 0; member < 4; ++member) {
      const float* row = lanes[lane / 4 * 4 + member].a[i / 2];
      const float* column = lanes[(lane % 4 * 2 + i % 2) * 4 + member].b;
      for (int k = 0; k < 2 * EACH; ++k) c[i] += row[k] * column[k];
    }
}

inline unsigned round_to_tf32(float x) {
  return isfinite(x) ? (__float_as_uint(x) + 0x1000u) & 0xffffe000u : __float_as_uint(x);
}

template <typename T>
unsigned pack_pair(float low, float high) { return T(low).bits | unsigned(T(high).bits) << 16; }
