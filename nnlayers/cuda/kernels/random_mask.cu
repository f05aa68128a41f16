// A thread fills 16 elements of the mask.
extern "C" __global__ void random_mask(const long long* key, const long long* draw, bool* mask,
                                       long long first, long long count, long long limit) {
  const long long start = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * 16;
  const unsigned bits = RandomMask{*key, *draw, first + start, limit}.word<16>();
  unsigned bytes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes[i] = (bits >> 4 * i & 15) * 0x204081 & 0x1010101;
  if (start + 16 <= count) store_pack(reinterpret_cast<unsigned*>(mask + start), bytes);
  else for (int i = 0; start + i < count; ++i) mask[start + i] = bits >> i & 1;
}
