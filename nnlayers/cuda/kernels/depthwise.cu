// Depthwise convolution and its gradients. A thread owns LANES channels of a tile of the target,
// and loads each point of the source's patch under that tile once. The target is y, or x for the
// input's gradient. X and Y are five strides each, and the filters lie as (tap, y's channel).

constexpr bool BACKWARD = PART == 1;
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// A family passes the sizes and strides that vary at launch. The compiler folds the others.
#define OF_AXIS(name) (AXIS == 0 ? name##_0 : AXIS == 1 ? name##_1 : name##_2)

// One spatial axis. A tile's points, like a patch's, lie DILATION apart. Taps are unrolled, or
// else the tile is one point, and each tap takes a pass of its own.
template <int AXIS>
struct Axis {
  static constexpr int STRIDE = OF_AXIS(STRIDE), PAD = OF_AXIS(PAD), DILATION = OF_AXIS(DILATION);
  static constexpr int TILE = OF_AXIS(TILE), TAPS = OF_AXIS(TAKEN), PASSES = OF_AXIS(KERNEL) / TAPS;
  static constexpr int GAP = TAPS > 1 ? DILATION : 1;
  static constexpr bool IS_POINT = TILE == 1 && TAPS == 1;
  // How far a gradient's patch starts before its tile, in the source's points and the target's.
  static constexpr int BACK = (TAPS + STRIDE - 2) / STRIDE, LEAD = PAD % STRIDE + BACK * STRIDE;
  static constexpr int PATCH =
      IS_POINT ? 1 : BACKWARD ? (TILE - 1 + LEAD) / STRIDE + 1 : (TILE - 1) * STRIDE + TAPS;

  __device__ static int sources() { return BACKWARD ? OF_AXIS(OUTPUT) : OF_AXIS(INPUT); }
  __device__ static int targets() { return BACKWARD ? OF_AXIS(INPUT) : OF_AXIS(OUTPUT); }
  __device__ static unsigned tiles() { return (targets() + TILE * GAP - 1) / (TILE * GAP) * GAP; }

  int start;
  __device__ explicit Axis(unsigned tile) : start(tile / GAP * (TILE * GAP) + tile % GAP) {}

  __device__ int target(int i) const { return start + i * GAP; }
  __device__ bool has_target(int i) const {
    return tiles() * TILE == targets() || target(i) < targets();
  }

  __device__ int source(int pass, int i) const {
    if (!BACKWARD) return start * STRIDE - PAD + pass * DILATION + i * GAP;
    if (!IS_POINT) return start / STRIDE + PAD / STRIDE + (i - BACK) * GAP;
    const int shifted = start + PAD - pass * DILATION;
    return shifted % STRIDE ? -1 : shifted / STRIDE;
  }
  __device__ bool has_source(int pass, int i) const { return unsigned(source(pass, i)) < sources(); }
  // Where one tile spans the axis, the compiler knows the padding, and leaves its products out.
  __device__ bool is_skipped(int i) const {
    return OF_AXIS(SPANS) && PASSES == 1 && !has_source(0, i);
  }

  // The point of the tile that the patch's point `i` meets through `tap`, or -1.
  __device__ static constexpr int meets(int i, int tap) {
    if (IS_POINT) return 0;
    const int at = BACKWARD ? i * STRIDE + tap - LEAD : (i - tap) % STRIDE ? -1 : (i - tap) / STRIDE;
    return at < TILE ? at : -1;
  }
};

using Depth = Axis<0>;
using Height = Axis<1>;
using Width = Axis<2>;
constexpr int PASSES = Depth::PASSES * Height::PASSES * Width::PASSES;

struct Tile {
  Index image;
  Depth z;
  Height y;
  Width x;
  __device__ explicit Tile(Count number)
      : image(number / Width::tiles() / Height::tiles() / Depth::tiles()),
        z(number / Width::tiles() / Height::tiles() % Depth::tiles()),
        y(number / Width::tiles() % Height::tiles()),
        x(number % Width::tiles()) {}
  __device__ Point target(int row, int column) const {
    return {z.start, y.target(row), x.target(column)};
  }
  __device__ bool has_target(int row, int column) const {
    return y.has_target(row) & x.has_target(column);
  }
};

// Steps from a pointer that all of a tile shares become constants in the instructions.
template <bool IS_X>
struct Image {
  template <typename Element>
  __device__ static Element* at(Element* array, Index image, Index channel, Point p) {
    return array + (image * (IS_X ? X_0 : Y_0) + channel * (IS_X ? X_1 : Y_1) + offset(p));
  }
  __device__ static Index step(int row, int column) {
    return offset({0, row * Height::GAP, column * Width::GAP});
  }
  __device__ static Index offset(Point p) {
    const Index z = p.z, y = p.y, x = p.x;
    return IS_X ? z * X_2 + y * X_3 + x * X_4 : z * Y_2 + y * Y_3 + x * Y_4;
  }
};
using Source = Image<!BACKWARD>;
using Target = Image<BACKWARD>;

using Values = real[LANES];

__device__ inline void load_or_zero(Values& values, const T* source, bool exists) {
  using Word = typename Bits<sizeof(T) * LANES>::type;
  const Word word = exists ? *reinterpret_cast<const Word*>(source) : Word();
  Pack<T, LANES> pack;
  memcpy(&pack, &word, sizeof pack);
  UNROLLED(lane, LANES) values[lane] = real(lane_of(pack, lane));
}

__device__ inline Point pass_point(unsigned pass) {
  return unravel(pass, Depth::PASSES, Height::PASSES, Width::PASSES);
}

__device__ inline int tap_of(Point pass, int row, int column) {
  return (pass.z * KERNEL_1 + pass.y + row) * KERNEL_2 + pass.x + column;
}

// Calls visit(values, tap's row, tap's column, tile's row, tile's column) for each product.
template <typename Visit>
__device__ inline void each_product(const T* source, const Tile& tile, Index channel, Point pass,
                                    Visit visit) {
  const Point corner = {tile.z.source(pass.z, 0), tile.y.source(pass.y, 0), tile.x.source(pass.x, 0)};
  if (!tile.z.has_source(pass.z, 0)) return;
  const T* patch = Source::at(source, tile.image, channel, corner);
  UNROLLED(row, Height::PATCH) {
    Values line[Width::PATCH];
    UNROLLED(column, Width::PATCH) {
      const bool exists = tile.y.has_source(pass.y, row) & tile.x.has_source(pass.x, column);
      load_or_zero(line[column], patch + Source::step(row, column), exists);
    }
    UNROLLED(i, Height::TAPS) if (Height::meets(row, i) >= 0 && !tile.y.is_skipped(row))
      UNROLLED(j, Width::TAPS) UNROLLED(column, Width::PATCH)
        if (Width::meets(column, j) >= 0 && !tile.x.is_skipped(column))
          visit(line[column], i, j, Height::meets(row, i), Width::meets(column, j));
  }
}

// A block has CHANNEL_THREADS threads along the target's CHANNELS, and WORKERS along the tiles.
constexpr int WORKERS = THREADS / CHANNEL_THREADS;
constexpr int CHANNEL_BLOCKS = (CHANNELS / LANES + CHANNEL_THREADS - 1) / CHANNEL_THREADS;

__device__ inline Index own_channel() {
  return (blockIdx.x % CHANNEL_BLOCKS * CHANNEL_THREADS + threadIdx.x % CHANNEL_THREADS) * LANES;
}

#if PART < 2

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise(const T* __restrict__ source, const T* __restrict__ w, Out* __restrict__ target,
              const __grid_constant__ Operands operands AND_SIZES) {
  LOAD_SIZES;
  const Index channel = own_channel();
  const Count number = Count(blockIdx.x / CHANNEL_BLOCKS) * WORKERS + threadIdx.x / CHANNEL_THREADS;
  if (number >= TILES || channel >= CHANNELS) return;
  const Tile tile(number);

  Values sums[Height::TILE][Width::TILE] = {};
#pragma unroll 1
  for (int turn = 0; turn < PASSES * (BACKWARD ? MULTIPLIER : 1); ++turn) {
    const Point pass = pass_point(turn);
    const Index map = BACKWARD ? channel * MULTIPLIER + turn / PASSES : channel;
    Values filter[Height::TAPS][Width::TAPS];
    UNROLLED(i, Height::TAPS) UNROLLED(j, Width::TAPS)
      load_or_zero(filter[i][j], w + map + Index(tap_of(pass, i, j)) * MAPS, true);
    each_product(
        source, tile, BACKWARD ? map : map / MULTIPLIER, pass,
        [&](const Values& values, int i, int j, int row, int column) {
          UNROLLED(lane, LANES) sums[row][column][lane] += values[lane] * filter[i][j][lane];
        });
  }

  Out* corner = Target::at(target, tile.image, channel, tile.target(0, 0));
  UNROLLED(row, Height::TILE) UNROLLED(column, Width::TILE) if (tile.has_target(row, column)) {
    Pack<Out, LANES> results;
    UNROLLED(lane, LANES) results.at[lane] = finish(
        sums[row][column][lane], operands, tile.image, channel + lane, tile.target(row, column));
    copy_pack<Out, LANES>(corner + Target::step(row, column), &results);
  }
}

#else

using FilterRow = Sums<Width::TAPS * LANES>;

// PARTS blocks take the tiles in turns, and each sums its own into its share: (part, tap, channel).
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise(const T* __restrict__ x, const T* __restrict__ dy, real* __restrict__ shares
              AND_SIZES) {
  __shared__ FilterRow exchange[THREADS];
  LOAD_SIZES;
  const Index channel = own_channel();
  const Point pass = pass_point(blockIdx.x / CHANNEL_BLOCKS);
  const Count part = blockIdx.x / CHANNEL_BLOCKS / PASSES, worker = threadIdx.x / CHANNEL_THREADS;

  FilterRow sums[Height::TAPS] = {};
  if (channel < CHANNELS)
#pragma unroll 1
    for (Count number = part * WORKERS + worker; number < TILES; number += PARTS * WORKERS) {
      const Tile tile(number);
      const T* corner = Target::at(dy, tile.image, channel, tile.target(0, 0));
      Values grads[Height::TILE][Width::TILE];
      UNROLLED(row, Height::TILE) UNROLLED(column, Width::TILE) load_or_zero(
          grads[row][column], corner + Target::step(row, column), tile.has_target(row, column));
      each_product(
          x, tile, channel / MULTIPLIER, pass,
          [&](const Values& values, int i, int j, int row, int column) {
            // Past the target's edge the gradient is 0, which would still pass on an inf or a NaN.
            if (tile.has_target(row, column)) UNROLLED(lane, LANES)
              sums[i].at[j * LANES + lane] += values[lane] * grads[row][column][lane];
          });
    }

  UNROLLED(i, Height::TAPS) {
    reduce_threads<CHANNEL_THREADS, THREADS>(sums[i], exchange, false);
    if (worker == 0 && channel < CHANNELS)
      UNROLLED(j, Width::TAPS) UNROLLED(lane, LANES)
        shares[(Index(part) * TAPS + tap_of(pass, i, j)) * MAPS + channel + lane] =
            sums[i].at[j * LANES + lane];
  }
}

#endif
