// A recurrence along the middle axis of (outer, LENGTH, INNER), which has LINES lines.
// A block owns LANES lines, and one thread owns one of a line's SEGMENTS. It sums up what its
// segment does to a carry, learns its own carry from the segments before, and runs again to write.
extern "C" __global__ void scan(const T* x, const T* factor, T* y) {
  __shared__ Carry gains[SEGMENTS * LANES], offsets[SEGMENTS * LANES];
  constexpr long long SPAN = (LENGTH + SEGMENTS - 1LL) / SEGMENTS;
  const int lane = threadIdx.x % LANES, segment = threadIdx.x / LANES;
  const long long line = (long long)blockIdx.x * LANES + lane;
  const long long origin = line / INNER * LENGTH * INNER + line % INNER;
  const long long start = segment * SPAN;
  const long long end = line >= LINES ? 0 : start + SPAN < LENGTH ? start + SPAN : LENGTH;

  auto place = [=](long long i) { return origin + (REVERSE ? LENGTH - 1 - i : i) * INNER; };
  auto gain_at = [=](long long i) { return LINEAR && i > 0 ? Carry(factor[place(i)]) : Carry(1); };
  // A segment's gain may overflow where the running value, being 0, never does.
  auto after = [](Carry carry, Carry gain, Carry value) {
    return PRODUCT ? carry * value : carry == 0 && gain == gain ? value : gain * carry + value;
  };

  Carry carry = PRODUCT;
  if (SEGMENTS > 1) {
    Carry gain = 1, offset = PRODUCT;
    for (long long i = start; i < end; ++i) {
      offset = after(offset, gain_at(i), Carry(x[place(i)]));
      gain *= gain_at(i);
    }
    gains[threadIdx.x] = gain, offsets[threadIdx.x] = offset;
    __syncthreads();
    for (int earlier = lane; earlier < segment * LANES; earlier += LANES) {
      const Carry total = offsets[earlier];
      const bool stays_zero = PRODUCT && carry == 0 && total == total;
      if (!stays_zero) carry = after(carry, gains[earlier], total);
    }
  }
  for (long long i = start; i < end; ++i) {
    carry = after(carry, gain_at(i), Carry(x[place(i)]));
    y[place(i)] = T(carry);
  }
}
