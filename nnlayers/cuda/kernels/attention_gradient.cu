// One GOAL of attention's gradient, from scores that it computes again:
//   VECTORS    that of q, or BY_KEYS those of k and v
//   ROW_SUMS   the sums of an operand's terms along the columns, or each row's mean slope
//   PLACES     an operand's terms, added to zeros
// One thread makes each sum, so the order of its terms is fixed.

// The deep tiles have q and k, and the wide ones dy and v.
using DeepRows = Tile<ROWS, DEPTH>;
using WideRows = Tile<ROWS, WIDTH>;
using DeepColumns = Tile<COLUMNS, DEPTH>;
using WideColumns = Tile<COLUMNS, WIDTH>;
constexpr int STAGE_BYTES = DeepColumns::BYTES + WideColumns::BYTES;

// What the softmax's gradient needs of a query. `mean` weights the slopes by the softmax.
struct Statistics { float shift, log_total, mean; };

// Under a LINEAR weight, the mean slope is the product of the result and its gradient.
__device__ inline float mean_slope(const Sweep& sweep, int half) {
  constexpr int LANES = (ALIGNED >> Y & ALIGNED >> DY & 1) ? CHUNK : 1;
  const auto load = [&](int slot, int feature) {
    const Array& array = sweep.problem.arrays[slot];
    return load_pack<LANES>(array.of<T>(sweep.head) + sweep.row(half) * array.line + feature);
  };
  float sum = 0;
  FOR(step, (WIDTH + 4 * LANES - 1) / (4 * LANES)) {
    const int feature = (4 * step + threadIdx.x % 4) * LANES;
    if (feature >= WIDTH) continue;
    const auto y = load(Y, feature), dy = load(DY, feature);
    FOR(i, LANES) sum += float(y.at[i]) * float(dy.at[i]);
  }
  return row_sum(sum);
}

// The sweep for q's gradient also stores them, for the sweeps whose columns are queries.
__device__ inline Statistics statistics_of_row(const Sweep& sweep, int half) {
  const float peak = sweep.of_row(PEAK, half), total = sweep.of_row(TOTAL, half);
  const float mean = MAKES_MEAN ? 0 : LINEAR ? mean_slope(sweep, half) : sweep.of_row(GIVEN_MEAN, half);
  const bool sees_none = MASKED && total == 0;
  return {sees_none ? 0 : peak, sees_none ? INFINITY : log2f(total), mean};
}

// Where the columns are queries, their statistics and draws come along with each tile.
struct Notes {
  float statistics[3][COLUMNS];
  unsigned draws[ROWS / 32][COLUMNS];

  __device__ void fetch(const Formulas& formulas, const Sweep& sweep, int first) {
    const Problem& problem = sweep.problem;
    const auto query = [&](int column) { return min(first + column, problem.columns() - 1); };
    if (SOFTMAX && sweep.warp < 3) FOR(i, COLUMNS / 32) {
      const float* source = problem.arrays[SHIFT + sweep.warp].of<float>(sweep.head);
      const int column = 32 * i + own_lane();
      copy_word_async(statistics[sweep.warp] + column, source + query(column));
    }
    const int word = sweep.warp / (COLUMNS / 32), column = threadIdx.x % COLUMNS;
    const int key = sweep.first_row + 32 * word;
    if (!DROPS || word >= ROWS / 32 || key >= problem.rows()) return;
    if (KEEPS_DRAWS) copy_word_async(draws[word] + column, kept_draws(sweep, query(column), key));
    else draws[word][column] = formulas.dropout({query(column), key}).word();
  }

  template <typename Value>
  __device__ static Value own(const Value* line, int j, int i) {
    return load_pack<2>(line + own_column(j, 0)).at[i % 2];
  }

  __device__ Statistics of(int j, int i) const {
    return {own(statistics[0], j, i), own(statistics[1], j, i), own(statistics[2], j, i)};
  }

  __device__ bool drawn(int j, int i) const {
    return own(draws[threadIdx.x / 64], j, i) & 1u << own_row(i / 2) % 32;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
attend(const __grid_constant__ Problem problem) {
  const DeepRows deep_rows = {dynamic_shared()};
  const WideRows wide_rows = {deep_rows.bytes + DeepRows::BYTES};
  char* const stages = wide_rows.bytes + WideRows::BYTES;
  const auto deep = [&](int stage) { return DeepColumns{stages + stage * STAGE_BYTES}; };
  const auto wide = [&](int stage) { return WideColumns{deep(stage).bytes + DeepColumns::BYTES}; };
  Notes* const notes = reinterpret_cast<Notes*>(stages + 2 * STAGE_BYTES);
  Sweep sweep(problem, notes + 2);
  const Head& head = sweep.head;
  Fragment<EIGHTHS<DEPTH>> deep_sums = {};
  Fragment<EIGHTHS<WIDTH>> wide_sums = {};
  float row_sums[2] = {};

  const int step = PARTS_OF_HEADS ? problem.sizes[0] : 1;
  for (int member = PARTS_OF_HEADS ? head.at[0] : 0; member < sweep.members(); member += step) {
    sweep.move_along(SHARED, member);
    deep_rows.fetch<BY_KEYS ? K : Q>(problem, head, sweep.first_row, problem.rows());
    wide_rows.fetch<BY_KEYS ? V : DY>(problem, head, sweep.first_row, problem.rows());
    const Formulas formulas(problem, head);
    const auto fetch = [&](int first, int stage) {
      deep(stage).fetch<BY_KEYS ? Q : K>(problem, head, first, problem.columns());
      wide(stage).fetch<BY_KEYS ? DY : V>(problem, head, first, problem.columns());
      if constexpr (BY_KEYS) notes[stage].fetch(formulas, sweep, first);
    };

    // As in forward, nothing is skipped for a row whose scores are all low.
    const auto lowest_peak = [&] {
      if constexpr (BY_KEYS) return *problem.arrays[LOWEST].of<float>(head);
      return min(sweep.of_row(PEAK, 0), sweep.of_row(PEAK, 1));
    };
    sweep.list_tiles(formulas, !MAY_BE_LOW || !__syncthreads_or(lowest_peak() < float(LEAST_PEAK)));
    sweep.start(fetch);
    Statistics of_rows[2] = {};
    if (SOFTMAX && !BY_KEYS) FOR(half, 2) of_rows[half] = statistics_of_row(sweep, half);
    if (SOFTMAX && !BY_KEYS && GOAL == VECTORS && head.at[0] == 0) FOR(half, 2) {
      sweep.store_for_row(SHIFT, half, of_rows[half].shift);
      sweep.store_for_row(LOG_TOTAL, half, of_rows[half].log_total);
      sweep.store_for_row(MEAN, half, of_rows[half].mean);
    }

    sweep.run(fetch, [&](int first, int stage, bool is_clear) {
      Fragment<COLUMNS / 8> x, slopes;
      Draws draws = {};
      if constexpr (DROPS && !BY_KEYS) draws.fetch(formulas, sweep, first);
      multiply_lines(x, deep_rows, deep(stage));
      multiply_lines(slopes, wide_rows, wide(stage));
      await_products(x, slopes);
      if constexpr (DROPS && !BY_KEYS) draws.share();

      // The products in `x` become the weights, and the weights' slopes become the products'.
      const auto go_back = [&](auto clear) {
        constexpr bool IS_CLEAR = decltype(clear)::value;
        FOR(j, COLUMNS / 8) FOR(i, 4) {
          const int row = sweep.row(i / 2), column = first + own_column(j, i);
          const Place at = place_of(row, column, BY_KEYS ? notes[stage].drawn(j, i) : draws.at(j, i));
          const auto [shift, log_total, mean] = BY_KEYS ? notes[stage].of(j, i) : of_rows[i / 2];
          const float product = x[j][i], score = formulas.score<IS_CLEAR>(at, product);
          const float p = SOFTMAX ? exponential(score, shift, log_total) : score;
          const float of_p = formulas.back_through_weight<IS_CLEAR>(at, p, slopes[j][i]);
          const bool sees_none = MASKED && !LINEAR && log_total == INFINITY;
          const float of_score = sees_none ? 0 : SOFTMAX ? p * (of_p - mean) : of_p;
          if constexpr (GOAL == VECTORS) {
            x[j][i] = formulas.weigh<IS_CLEAR>(at, p);
            slopes[j][i] = formulas.back_through_score<IS_CLEAR>(at, product, of_score);
          } else if (IS_CLEAR || column < problem.columns()) {
            const float term = MAKES_MEAN ? of_score
                                          : formulas.term_in_score<IS_CLEAR>(at, product, of_score) +
                                            formulas.term_in_weight<IS_CLEAR>(at, p, slopes[j][i]);
            const Array& sums = problem.arrays[FIRST];
            if (GOAL == ROW_SUMS) row_sums[i / 2] += term;
            else if (sweep.has_row(i / 2)) atomicAdd(sums.of<float>(head) + row * sums.line + column, term);
          }
        }
      };
      is_clear ? go_back(Flag<true>()) : go_back(Flag<false>());
      if constexpr (GOAL == VECTORS) {
        sweep.fill_past_end(x, first, 0), sweep.fill_past_end(slopes, first, 0);
        mix_lines(deep_sums, slopes, deep(stage));
        if constexpr (BY_KEYS) mix_lines(wide_sums, x, wide(stage)), await_products(deep_sums, wide_sums);
        else await_products(deep_sums);
      }
    });
  }

  if constexpr (GOAL == VECTORS) {
    const Formulas formulas(problem, head);
    const int first = sweep.first_row;
    store_rows<FIRST, DEPTH>(deep_sums, formulas.back_through_score_factor(), problem, head, first);
    if (BY_KEYS) store_rows<SECOND, WIDTH>(wide_sums, formulas.weigh_factor(), problem, head, first);
  }
  if (GOAL == ROW_SUMS) FOR(half, 2) sweep.store_for_row(FIRST, half, row_sum(row_sums[half]));
}
