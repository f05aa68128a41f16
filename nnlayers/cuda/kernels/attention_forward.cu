// Attention's result, and under a softmax each row's peak and its sum of exponentials.
// If it is one of several PARTS, the result is not yet divided by that sum.

using Queries = Tile<ROWS, DEPTH>;
using Keys = Tile<COLUMNS, DEPTH>;
using Values = Tile<COLUMNS, WIDTH>;
constexpr int STAGE_BYTES = Keys::BYTES + Values::BYTES;
// A row's peak may lag this far behind its greatest score, so that its sums are seldom rescaled.
// Exponentials then reach exp(SLACK), for which half has no room once a formula multiplies them.
constexpr float SLACK = WEIGHS && sizeof(T) == 2 && !BFLOAT16 ? 0 : 3;

__device__ inline float shift_of(float peak) { return peak == -INFINITY ? 0 : peak; }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
attend(const __grid_constant__ Problem problem) {
  const Queries queries = {dynamic_shared()};
  char* const stages = queries.bytes + Queries::BYTES;
  const auto keys = [&](int stage) { return Keys{stages + stage * STAGE_BYTES}; };
  const auto values = [&](int stage) { return Values{keys(stage).bytes + Keys::BYTES}; };
  const Sweep sweep(problem, stages + 2 * STAGE_BYTES);
  queries.fetch<Q>(problem, sweep.head, sweep.first_row, problem.rows());
  const Formulas formulas(problem, sweep.head);
  Fragment<EIGHTHS<WIDTH>> y;
  float peak[2] = {}, total[2] = {};

  const auto fetch = [&](int first, int stage) {
    keys(stage).fetch<K>(problem, sweep.head, first, problem.columns());
    values(stage).fetch<V>(problem, sweep.head, first, problem.columns());
  };

  const auto raise_peaks = [&](const Fragment<COLUMNS / 8>& scores) {
    float top[2] = {peak[0], peak[1]};
    FOR(j, COLUMNS / 8) FOR(i, 4) top[i / 2] = fmaxf(top[i / 2], scores[j][i]);
    if (!__ballot_sync(~0u, top[0] > peak[0] + SLACK || top[1] > peak[1] + SLACK)) return;
    FOR(half, 2) {
      const float highest = across_row(top[half], [](float a, float b) { return fmaxf(a, b); });
      const float decay = exponential(peak[half], shift_of(highest));
      peak[half] = highest, total[half] *= decay;
      if (LINEAR) FOR(j, EIGHTHS<WIDTH>) FOR(i, 2) y[j][2 * half + i] *= decay;
    }
  };

  // A weight that is not LINEAR needs the row's final sum, so one sweep counts and another mixes.
  const auto run = [&](auto counts, auto mixes) {
    sweep.start(fetch);
    sweep.run(fetch, [&](int first, int stage, bool is_clear) {
      constexpr bool COUNTS = decltype(counts)::value, MIXES = decltype(mixes)::value;
      Fragment<COLUMNS / 8> x;
      Draws draws = {};
      multiply_lines(x, queries, keys(stage));
      if constexpr (DROPS) draws.fetch(formulas, sweep, first), draws.share();
      await_products(x);

      const auto place = [&](int j, int i) {
        return Place{sweep.row(i / 2), first + own_column(j, i), draws.at(j, i)};
      };
      if (is_clear) FOR(j, COLUMNS / 8) FOR(i, 4) x[j][i] = formulas.score<true>(place(j, i), x[j][i]);
      else FOR(j, COLUMNS / 8) FOR(i, 4) x[j][i] = formulas.score<false>(place(j, i), x[j][i]);
      sweep.fill_past_end(x, first, SOFTMAX ? -INFINITY : 0);
      if constexpr (COUNTS) raise_peaks(x);
      if (SOFTMAX) FOR(j, COLUMNS / 8) FOR(i, 4) {
        const float e = exponential(x[j][i], shift_of(peak[i / 2]));
        if constexpr (COUNTS) total[i / 2] += e;
        const float p = COUNTS ? e : MASKED && total[i / 2] == 0 ? 0 : e / total[i / 2];
        x[j][i] = formulas.weigh<false>(place(j, i), p);
      }
      // Past the last key a weight need not stay 0: think of `p / (keys - key)`.
      if constexpr (!LINEAR || WEIGHS_BY_PLACE) sweep.fill_past_end(x, first, 0);
      if constexpr (MIXES) mix_lines(y, x, values(stage)), await_products(y);
    });
  };

  // In a row whose scores are all low, the hidden keys count too.
  for (bool skips = true;; skips = false) {
    FOR(j, EIGHTHS<WIDTH>) FOR(i, 4) y[j][i] = 0;
    FOR(half, 2) peak[half] = -INFINITY, total[half] = 0;
    sweep.list_tiles(formulas, skips);
    run(Flag<SOFTMAX>(), Flag<LINEAR>());
    if (!MAY_BE_LOW || !skips || !__syncthreads_or(min(peak[0], peak[1]) < float(LEAST_PEAK))) break;
  }
  if (SOFTMAX) FOR(half, 2) {
    total[half] = row_sum(total[half]);
    const float scale = MASKED && total[half] == 0 ? 0 : 1 / total[half];
    if (LINEAR && !PARTS) FOR(j, EIGHTHS<WIDTH>) FOR(i, 2) y[j][2 * half + i] *= scale;
    sweep.store_for_row(PEAK, half, peak[half]), sweep.store_for_row(TOTAL, half, total[half]);
  }
  if constexpr (!LINEAR) run(Flag<false>(), Flag<true>());
  store_rows<FIRST, WIDTH>(y, formulas.weigh_factor(), problem, sweep.head, sweep.first_row);
}
