// The squares of a flat f32 group, summed in f64: for each block, then over the blocks.

#ifdef ELEMENT_IS_f32
// Only the first thread gets the result.
INLINE double sum_of_block(double own) {
    __shared__ double all[SWEEP_THREADS];
    all[threadIdx.x] = own;
    ROLLED for (u32 half = SWEEP_THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) all[threadIdx.x] = own += all[threadIdx.x + half];
    }
    return own;
}

KERNEL(SWEEP_THREADS) square_sums(u64 length, const float* x, double* of_block) {
    double squares = 0;
    by_width<4>(length, [&](auto zeros) {
        across_grid(length, zeros, [&](auto v, u64 at) {
            v = v.load(x + at);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                squares += double(v[i]) * v[i];
        });
    });
    squares = sum_of_block(squares);
    if (threadIdx.x == 0) of_block[blockIdx.x] = squares;
}

KERNEL(SWEEP_THREADS) add_squares(u32 blocks, const double* of_block, float* sum) {
    double total = 0;
    ROLLED for (u32 block = threadIdx.x; block < blocks; block += blockDim.x) total += of_block[block];
    total = sum_of_block(total);
    if (threadIdx.x > 0) return;
    total += double(sum[0]) + sum[1];
    sum[0] = float(total), sum[1] = float(total - float(total));
}
#endif
