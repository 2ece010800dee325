extern "C" __global__ void add(float* out, const float* in, float amount, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = in[i] + amount;
}

// Reverses 64 values through dynamic shared memory.
template <bool barrier> __device__ void mirror(float* out, const float* in) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = in[threadIdx.x];
    if (barrier) __syncthreads();
    out[threadIdx.x] = tile[63 - threadIdx.x];
}

extern "C" __global__ void reverse(float* out, const float* in) { mirror<true>(out, in); }
extern "C" __global__ void reverse_without_barrier(float* out, const float* in) { mirror<false>(out, in); }
