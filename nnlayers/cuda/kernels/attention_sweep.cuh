// Which rows a block owns, and its sweep over the tiles of columns that they can see.

// In a CLEAR tile all columns exist and no mask applies, so the formulas are shorter.
enum State { HIDDEN, MIXED, CLEAR };

// About twice as many as a large GPU runs at once. Where all sweeps are equally long, one head at a
// time makes better use of the cache.
constexpr unsigned GROUP_BLOCKS = HIDES_BY_INDEX ? 1024 : 1;

struct Sweep {
  const Problem& problem;
  unsigned* list;  // In shared memory: a word for each tile, and one more.
  const unsigned warp = uniform(threadIdx.x / 32);
  Head head;
  int first_row, first_tile, tiles;

  // Heads along the axes in the bits of SHARED add to one result, so a block visits all of those.
  __device__ Sweep(const Problem& problem, void* list)
      : problem(problem), list(static_cast<unsigned*>(list)) {
    // Heads go in groups, each of which starts with a causal mask's longest sweeps, so that the
    // launch ends with short ones. Blocks are counted from that end.
    const unsigned blocks = (problem.rows() + ROWS - 1) / ROWS, heads = gridDim.x / blocks;
    const unsigned group = max(1u, GROUP_BLOCKS / blocks), number = gridDim.x - 1 - blockIdx.x;
    const unsigned first = number / (group * blocks) * group, count = min(group, heads - first);
    const unsigned within = number - first * blocks, own = within / count;
    first_row = ROWS * (BY_KEYS ? blocks - 1 - own : own);
    move_along(~SHARED, first + within % count);
    const unsigned all = (problem.columns() + COLUMNS - 1) / COLUMNS, parts = problem.sizes[0];
    const int each = PARTS && !PARTS_OF_HEADS ? (all + parts - 1) / parts : all;
    first_tile = PARTS_OF_HEADS ? 0 : head.at[0] * each, tiles = min(each, int(all) - first_tile);
  }

  __device__ void move_along(int axes, unsigned number) {
    FOR(i, AXES) {
      const int axis = AXES - 1 - i;
      const unsigned size = axis || PARTS ? problem.sizes[axis] : 1;
      if (axes >> axis & 1) head.at[axis] = number % size, number /= size;
    }
  }

  __device__ int members() const {
    int count = 1;
    FOR(axis, AXES) if (SHARED >> axis & 1) count *= problem.sizes[axis];
    return count;
  }

  // A row past the end stands for the last one.
  __device__ int row(int half) const { return min(first_row + own_row(half), problem.rows() - 1); }
  __device__ bool has_row(int half) const { return first_row + own_row(half) < problem.rows(); }

  // The row's element in an array that has one float for each.
  __device__ float& of_row(int array, int half) const {
    return problem.arrays[array].of<float>(head)[row(half)];
  }

  __device__ void store_for_row(int array, int half, float value) const {
    if (threadIdx.x % 4 == 0 && has_row(half) && blockIdx.y == 0) of_row(array, half) = value;
  }

  __device__ void fill_past_end(Fragment<COLUMNS / 8>& x, int first, float value) const {
    const int count = problem.columns() - first;
    if (count < COLUMNS)
      FOR(j, COLUMNS / 8) FOR(i, 4) x[j][i] = own_column(j, i) < count ? x[j][i] : value;
  }

  // `see(first, last)` is given the corners of the tile.
  template <typename See>
  __device__ State state_of(int tile, bool skips, See see) const {
    const int column = (first_tile + tile) * COLUMNS, end = min(column + COLUMNS, problem.columns());
    const Place last = place_of(min(first_row + ROWS, problem.rows()) - 1, end - 1);
    const Sight sight = see(place_of(first_row, column), last);
    return skips && !sight.visible ? HIDDEN : sight.masked || end - column < COLUMNS ? MIXED : CLEAR;
  }

  // A warp reads a tile's masks, place by place along the axes on which they vary.
  __device__ static Sight look(const Formulas& formulas, Place first, Place last) {
    constexpr int KEYS = BY_KEYS ? ROWS : COLUMNS, QUERIES = BY_KEYS ? COLUMNS : ROWS;
    constexpr int LINES = LOOKS_BY_KEY && LOOKS_BY_QUERY ? QUERIES : 1, AT_ONCE = LINES > 1 ? 8 : 1;
    Sight all = {false, false};
    for (int line = 0; line < LINES; line += AT_ONCE) {
      FOR(i, AT_ONCE) FOR(run, (LOOKS_BY_KEY ? KEYS : QUERIES) / 32) {
        const int along = 32 * run + own_lane();
        const Place at = {min(first.query + (LOOKS_BY_KEY ? line + i : along), last.query),
                          min(first.key + along, last.key)};
        const Sight sight = formulas.look(at, first, last);
        all.visible |= sight.visible, all.masked |= sight.masked;
      }
      all = {__ballot_sync(~0u, all.visible) != 0, __ballot_sync(~0u, all.masked) != 0};
      if (all.visible && (all.masked || !HAS_MASKS)) break;
    }
    return all;
  }

  // Lists the tiles to visit, as 4 * tile + state, and then a 0. Bounds on the indices settle most
  // tiles, and only the others are looked at.
  __device__ void list_tiles(const Formulas& formulas, bool skips) const {
    const auto by_bounds = [&](Place first, Place last) { return formulas.bound(first, last); };
    const auto by_looking = [&](Place first, Place last) { return look(formulas, first, last); };
    for (int tile = threadIdx.x; tile < tiles; tile += THREADS)
      list[tile] = state_of(tile, skips, by_bounds);
    __syncthreads();
    if constexpr (LOOKS_BY_KEY || LOOKS_BY_QUERY) {
      for (int tile = warp; tile < tiles; tile += THREADS / 32) {
        if (uniform(list[tile]) == HIDDEN) continue;
        const State state = state_of(tile, skips, by_looking);
        __syncwarp();
        if (own_lane() == 0) list[tile] = state;
      }
      __syncthreads();
    }
    if (warp == 0) {
      int count = 0;
      for (int first = 0; first <= tiles; first += 32) {
        const int tile = first + own_lane();
        const unsigned state = tile < tiles ? list[tile] : HIDDEN, seen = __ballot_sync(~0u, state);
        const int place = count + __popc(seen & ((1u << own_lane()) - 1));
        __syncwarp();
        if (state || tile == tiles) list[place] = state ? 4 * (first_tile + tile) + state : 0;
        count += __popc(seen);
      }
    }
    __syncthreads();
  }

  // fetch(first_column, stage) starts a tile's copies to one of two stages.
  template <typename Fetch>
  __device__ void start(Fetch fetch) const {
    if (const unsigned entry = uniform(list[0])) fetch(entry / 4 * COLUMNS, 0);
    commit_copies();
  }

  // After `start`, calls visit(first_column, stage, is_clear) for each listed tile, while the next
  // one is on its way.
  template <typename Fetch, typename Visit>
  __device__ void run(Fetch fetch, Visit visit) const {
    unsigned entry = uniform(list[0]);
    for (int step = 0; entry; ++step) {
      const unsigned next = uniform(list[step + 1]);
      wait_for_copies<0>(), publish_copies(), __syncthreads();
      if (next) fetch(next / 4 * COLUMNS, ~step & 1);
      commit_copies();
      visit(entry / 4 * COLUMNS, step & 1, entry % 4 == CLEAR);
      entry = next;
    }
    wait_for_copies<0>(), __syncthreads();
  }
};

// Dropout's bits for a query and 32 keys. Under KEEPS_DRAWS, forward stores them for the gradient.
__device__ inline unsigned* kept_draws(const Sweep& sweep, int query, int key) {
  const Array& array = sweep.problem.arrays[DRAWS];
  return array.of<unsigned>(sweep.head) + key / 32 * array.line + query;
}

// Dropout's bits at a thread's places in a tile whose rows are queries.
struct Draws {
  unsigned own, words[COLUMNS / 16];

  // The four threads of two rows take one word each, and pass it to the others in `share`.
  __device__ void fetch(const Formulas& formulas, const Sweep& sweep, int first) {
    const int half = threadIdx.x % 2, query = sweep.row(half);
    const int key = first + threadIdx.x % 4 / 2 * 32, end = min(first + COLUMNS, sweep.problem.columns());
    unsigned* kept = kept_draws(sweep, query, min(key, end - 1));
    own = KEEPS_DRAWS && GOAL != RESULT ? __ldg(kept) : formulas.dropout({query, key}).word();
    if (KEEPS_DRAWS && GOAL == RESULT && key < end && sweep.has_row(half) && blockIdx.y == 0) *kept = own;
  }

  __device__ void share() {
    FOR(i, COLUMNS / 16) words[i] = __shfl_sync(~0u, own, own_lane() / 4 * 4 + i) >> own_column(0, 0);
  }

  __device__ bool at(int j, int i) const { return words[j / 4 * 2 + i / 2] >> (j % 4 * 8 + i % 2) & 1; }
};

// exp(score - shift) / 2 ** log_total. The two stay apart, and the subtraction is not fused with a
// product, so that a shift of -1e9 cancels exactly.
__device__ inline float exponential(float score, float shift, float log_total = 0) {
  return coarse_exp2(__fsub_rn(score, shift) * LOG2_E - log_total);
}
