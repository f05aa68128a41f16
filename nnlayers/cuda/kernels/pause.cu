// Occupies the stream for about 300 microseconds.
extern "C" __global__ void pause() {
  const long long start = clock64();
  while (clock64() - start < 550000) {
  }
}
