// The parallel scan of a linear recurrence.

struct Step {
  real gain, offset;
  bool uses;  // Otherwise it drops the value that enters it, even if that is NaN.

  __device__ real after(real value) const { return uses ? gain * value + offset : offset; }
};

// What some steps make of the value that enters them. The product of their gains can leave any
// type's range while the values stay inside it, so it is `gain` times 2 to the power of `exponent`.
struct Stretch {
  double gain, offset;
  int exponent, uses;

  __device__ static Stretch constant(double value) { return {1, value, 0, false}; }

  // Leaves room in `gain` for four more factors of float32, or one of float64.
  __device__ void rescale() {
    if (fabs(gain) < 0x1p-200 || fabs(gain) > 0x1p200) {
      int moved = 0;
      if (fabs(gain) < INFINITY) gain = frexp(gain, &moved);
      exponent += moved;
    }
  }

  __device__ double after(double value) const {
    if (!uses) return offset;
    const double product = gain * value;
    return (exponent ? ldexp(product, exponent) : product) + offset;
  }

  __device__ Stretch then(const Stretch& next) const {
    if (!uses || !next.uses) return constant(next.after(offset));
    Stretch both = {gain * next.gain, next.after(offset), exponent + next.exponent, true};
    both.rescale();
    return both;
  }
};

template <int STEPS>
__device__ inline Stretch stretch_of(const Step (&steps)[STEPS]) {
  Stretch whole = {1, 0, 0, true};
  real offset = 0;
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    whole.gain *= steps[i].gain, whole.uses &= steps[i].uses;
    if (sizeof(real) == 8 || (STEPS - 1 - i) % 4 == 0) whole.rescale();
    offset = i ? steps[i].after(offset) : steps[i].offset;
  }
  whole.offset = offset;
  return whole;
}

// A stretch on its way to another block. Its words start at 0 and are never 0 once written, so
// each one shows by itself that it has arrived, with no flag or fence.
struct Message {
  volatile unsigned long long words[3];

  __device__ void send(const Stretch& stretch) {
    unsigned long long bits[3];
    memcpy(bits, &stretch, sizeof bits);
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = ~bits[i] ? ~bits[i] : 1;  // A NaN stays a NaN.
  }

  __device__ Stretch receive() const {
    unsigned long long bits[3];
    do bits[0] = ~words[0], bits[1] = ~words[1], bits[2] = ~words[2];
    while (!~bits[0] || !~bits[1] || !~bits[2]);
    Stretch stretch;
    memcpy(&stretch, bits, sizeof bits);
    return stretch;
  }
};

// From one span of one line: what it does by itself, and then the value that leaves it.
struct Messages {
  Message alone, leaving;
};

// Leaves in `shared` what each of the first COUNT segments does together with all before it.
template <int LINES, int COUNT>
__device__ inline void scan_segments(Stretch own, Stretch* shared) {
  const int segment = threadIdx.x / LINES;
  shared[threadIdx.x] = own;
  __syncthreads();
#pragma unroll
  for (int gap = 1; gap < COUNT; gap *= 2) {
    const bool takes_part = segment >= gap && segment < COUNT;
    if (takes_part) own = shared[threadIdx.x - gap * LINES].then(own);
    __syncthreads();
    if (takes_part) shared[threadIdx.x] = own;
    __syncthreads();
  }
}

// The value that enters this thread's segment. `messages` are those of its own span and line, and
// each earlier span's lie `pitch` before. A block takes the value that left the span REACH before
// its own, and passes it through those between. So REACH spans run at once, and always add in the
// same order. It waits only for blocks with lower numbers, which have started before it.
template <int LINES, int SEGMENTS, int REACH>
__device__ inline real entering_value(const Stretch& own, real start, Index span, Index spans,
                                      Messages* messages, long long pitch) {
  __shared__ Stretch segments[LINES * SEGMENTS], earlier[LINES * SEGMENTS];
  const int line = threadIdx.x % LINES, segment = threadIdx.x / LINES;
  const bool sends = segment == SEGMENTS - 1 && span + 1 < spans;
  scan_segments<LINES, SEGMENTS>(own, segments);
  if (sends && REACH > 1) messages->alone.send(segments[threadIdx.x]);

  const int back = REACH - segment;
  Stretch before = Stretch::constant(start);
  if (back > 0 && back <= span) {
    const Messages& other = messages[-back * pitch];
    before = (segment ? other.alone : other.leaving).receive();
  }
  scan_segments<LINES, REACH>(before, earlier);
  const real value = earlier[(REACH - 1) * LINES + line].offset;
  if (sends) messages->leaving.send(Stretch::constant(real(segments[threadIdx.x].after(value))));
  return segment ? real(segments[threadIdx.x - LINES].after(value)) : value;
}
