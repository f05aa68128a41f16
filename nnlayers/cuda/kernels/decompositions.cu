// Factorisations of N by N matrices. One block owns one matrix, and works on a copy in double.

enum { DETERMINANT, LOG_DETERMINANT, INVERSE, ADJUGATE };

// Gauss-Jordan elimination with partial pivoting, on rows of WIDTH: the matrix, and for an inverse
// the identity beside it. Step k changes only the columns after k.
extern "C" __global__ void eliminate(const T* __restrict__ x, T* __restrict__ y, double* work) {
  const long long n = N, matrix = blockIdx.x;
  constexpr bool INVERTS = WIDTH > N;
  x += matrix * n * n, work += matrix * n * WIDTH;
  for (long long at = threadIdx.x; at < n * WIDTH; at += blockDim.x) {
    const long long row = at / WIDTH, column = at % WIDTH;
    work[at] = column < n ? double(x[row * n + column]) : double(column - n == row);
  }
  __syncthreads();

  double determinant = 1, logarithm = 0;
  for (long long k = 0; k < n; ++k) {
    long long best = k;
    double pivot = work[k * WIDTH + k];
    for (long long row = k + 1; row < n && pivot == pivot; ++row)
      if (!(fabs(work[row * WIDTH + k]) <= fabs(pivot))) best = row, pivot = work[row * WIDTH + k];
    // The adjugate is continuous, so that of a singular matrix is that of one very near it.
    if (RESULT == ADJUGATE && pivot == 0) pivot = 1e-30;
    determinant *= best == k ? pivot : -pivot, logarithm += log(fabs(pivot));
    if (pivot == 0) break;  // Every thread has found the same pivot.

    for (long long column = k + 1 + threadIdx.x; column < WIDTH; column += blockDim.x) {
      const double scaled = work[best * WIDTH + column] / pivot;
      work[best * WIDTH + column] = work[k * WIDTH + column];
      work[k * WIDTH + column] = scaled;
    }
    __syncthreads();
    for (long long at = (INVERTS ? 0 : k * WIDTH) + threadIdx.x; at < n * WIDTH; at += blockDim.x) {
      const long long row = at / WIDTH, column = at % WIDTH;
      if (row != k && column > k)
        work[at] -= work[(row == best ? k : row) * WIDTH + k] * work[k * WIDTH + column];
    }
    __syncthreads();
  }

  if (INVERTS) {
    const double scale = RESULT == ADJUGATE ? determinant : logarithm == -INFINITY ? NAN : 1;
    for (long long at = threadIdx.x; at < n * n; at += blockDim.x)
      y[matrix * n * n + at] = T(scale * work[at / n * WIDTH + n + at % n]);
  } else if (threadIdx.x == 0) {
    y[matrix] = T(RESULT == DETERMINANT ? determinant : logarithm);
  }
}

// Step k takes column k from the later ones. Columns are scaled only at the end.
extern "C" __global__ void cholesky(const T* __restrict__ x, T* __restrict__ y, double* work) {
  const long long n = N, start = blockIdx.x * n * n;
  x += start, y += start, work += start;
  for (long long at = threadIdx.x; at < n * n; at += blockDim.x) work[at] = double(x[at]);
  __syncthreads();

  bool positive = true;
  for (long long k = 0; k < n; ++k) {
    const double pivot = work[k * n + k];
    positive &= pivot > 0;
    for (long long at = (k + 1) * n + threadIdx.x; at < n * n; at += blockDim.x) {
      const long long row = at / n, column = at % n;
      if (k < column && column <= row) work[at] -= work[row * n + k] * work[column * n + k] / pivot;
    }
    __syncthreads();
  }
  for (long long at = threadIdx.x; at < n * n; at += blockDim.x) {
    const long long row = at / n, column = at % n;
    y[at] = T(!positive ? NAN : column > row ? 0 : work[at] / sqrt(work[column * n + column]));
  }
}
