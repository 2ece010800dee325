// The squares of a flat f32 group, summed for each block.

#ifdef ELEMENT_IS_f32
KERNEL(SWEEP_THREADS) square_sums(u64 length, const float* x, float* of_block) {
    float squares = 0;
    by_width<4>(length, [&](auto zeros) {
        across_grid(length, zeros, [&](auto v, u64 at) {
            v = v.load(x + at);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                squares += v[i] * v[i];
        });
    });
    squares = reduce_block(squares, Plus());
    if (threadIdx.x == 0) of_block[blockIdx.x] = squares;
}
#endif
