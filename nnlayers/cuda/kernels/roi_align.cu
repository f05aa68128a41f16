// RoI align between images of sizes IMAGES_* (N, C, H, W) and bins of sizes BINS_* (K, C, h, w).

#define BINS_PER_MAP ((long long)BINS_2 * BINS_3)
#define ALL_BINS (BINS_PER_MAP * BINS_1 * BINS_0)

// Calls visit(pixel, weight) for both pixels around each sample of one bin, along one axis.
template <typename Visit>
__device__ inline void along_axis(double start, double stop, int bin, int bins, int size,
                                  Visit visit) {
  const double length = (stop - start) / bins;
  const double count = SAMPLES > 0 ? SAMPLES : fmax(ceil(length), 1.0), step = length / count;
  start += bin * length;
  double first = 0, last = count;
  if (step > 0) {  // A box may be far larger than the image.
    first = fmax(first, floor((-1 - start) / step) - 1);
    last = fmin(last, floor((size - start) / step) + 1);
  }
  for (long long i = 0; i < last - first; ++i) {
    const double place = start + (first + i + 0.5) * step;
    if (place < -1 || place > size) continue;
    const double inside = fmin(fmax(place, 0.0), size - 1.0), share = inside - floor(inside);
    visit(int(inside), real((1 - share) / count));
    if (share > 0) visit(int(inside) + 1, real(share / count));
  }
}

// Calls visit(position in the images, weight) for everything that the bin at `at` averages.
template <typename Visit>
__device__ inline void over_bin(long long at, const long long* image, const real* corners,
                                Visit visit) {
  const long long box = at / BINS_PER_MAP / BINS_1, channel = at / BINS_PER_MAP % BINS_1;
  const long long map = image[box] * IMAGES_1 + channel;
  corners += 4 * box;
  for (int i = 0; i < 4; ++i)
    if (!(fabs(corners[i]) < INFINITY)) return;
  along_axis(corners[1], corners[3], at / BINS_3 % BINS_2, BINS_2, IMAGES_2, [&](int row, real a) {
    along_axis(corners[0], corners[2], at % BINS_3, BINS_3, IMAGES_3, [&](int column, real b) {
      visit((map * IMAGES_2 + row) * IMAGES_3 + column, a * b);
    });
  });
}

// One thread owns one bin.
extern "C" __global__ void pool_regions(const T* __restrict__ x,
                                        const long long* __restrict__ image,
                                        const real* __restrict__ corners, T* __restrict__ y AND_SIZES) {
  LOAD_SIZES;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= ALL_BINS) return;
  real sum = 0;
  over_bin(at, image, corners, [&](long long pixel, real weight) { sum += weight * real(x[pixel]); });
  y[at] = T(sum);
}

// One thread adds one bin. The order of the additions varies from run to run.
extern "C" __global__ void spread_regions(const T* __restrict__ dy,
                                          const long long* __restrict__ image,
                                          const real* __restrict__ corners, real* dx AND_SIZES) {
  LOAD_SIZES;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= ALL_BINS) return;
  over_bin(at, image, corners,
           [&](long long pixel, real weight) { atomicAdd(dx + pixel, weight * real(dy[at])); });
}

// One thread owns one channel of one image, and adds to it in the order of the bins.
extern "C" __global__ void spread_regions_in_order(const T* __restrict__ dy,
                                                   const long long* __restrict__ image,
                                                   const real* __restrict__ corners, real* dx AND_SIZES) {
  LOAD_SIZES;
  const long long map = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  for (long long box = 0; box < BINS_0; ++box) {
    if (image[box] != map / IMAGES_1) continue;
    const long long start = (box * BINS_1 + map % IMAGES_1) * BINS_PER_MAP;
    for (long long at = start; at < start + BINS_PER_MAP; ++at)
      over_bin(at, image, corners,
               [&](long long pixel, real weight) { dx[pixel] += weight * real(dy[at]); });
  }
}
