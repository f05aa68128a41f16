// Suppression among COUNT boxes (x, y, width, height). One block owns one of the GROUPS groups of
// a sample, and goes through its boxes in `order`: each that has a score, and with GREEDY is still
// kept, drops the later ones that overlap it.

__device__ inline real shared_length(const T* a, const T* b, int axis) {
  const real a_half = real(a[axis + 2]) / 2, b_half = real(b[axis + 2]) / 2;
  const real high = fmin(real(a[axis]) + a_half, real(b[axis]) + b_half);
  return fmax(high - fmax(real(a[axis]) - a_half, real(b[axis]) - b_half), real(0));
}

extern "C" __global__ void suppress(const T* __restrict__ boxes, const T* __restrict__ scores,
                                    const long long* __restrict__ order, unsigned char* kept,
                                    real limit AND_SIZES) {
  LOAD_SIZES;
  const long long start = (long long)blockIdx.x * COUNT;
  boxes += (long long)(blockIdx.x / GROUPS) * COUNT * 4;
  scores += start, order += start, kept += start;
  for (long long i = threadIdx.x; i < COUNT; i += blockDim.x) kept[i] = real(scores[i]) != 0;
  __syncthreads();

  for (long long rank = 0; rank < COUNT; ++rank) {
    // Only later ranks change, so all threads agree.
    if (GREEDY ? !kept[order[rank]] : real(scores[order[rank]]) == 0) continue;
    const T* best = boxes + 4 * order[rank];
    for (long long later = rank + 1 + threadIdx.x; later < COUNT; later += blockDim.x) {
      if (!kept[order[later]]) continue;
      const T* box = boxes + 4 * order[later];
      const real shared = shared_length(best, box, 0) * shared_length(best, box, 1);
      const real areas = real(best[2]) * real(best[3]) + real(box[2]) * real(box[3]);
      if (shared / (areas - shared) > limit) kept[order[later]] = 0;
    }
    __syncthreads();
  }
}
