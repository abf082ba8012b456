// out = factor * x. The loader supplies T and TILE_ROWS.

__global__ void scale(T* out, const T* x, float factor, int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * TILE_ROWS + threadIdx.x;
  if (i < n) out[i] = T(float(x[i]) * factor);
}
