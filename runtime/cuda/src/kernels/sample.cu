// `ftc_ir::op::Sample`. A block takes one row, and finds by halving what a sort and a running sum would.

#ifdef ELEMENT_IS_f32
KERNEL(SOFTMAX_THREADS) sample(Rows rows, u32 cols, const float* logits, const float* draws, u32* tokens) {
    const u32 row = blockIdx.x;
    if (row >= rows.live()) {
        if (threadIdx.x == 0) tokens[row] = 0;
        return;
    }
    logits += u64(row) * cols;
    const float draw = draws[3 * row], temperature = draws[3 * row + 1], top_p = draws[3 * row + 2];
    float top = LOWEST, flaws = 0;
    ROLLED for (u32 col = threadIdx.x; col < cols; col += blockDim.x) top = max(top, logits[col]), flaws += logits[col] * 0;
    top = reduce_block(top, Larger());
    if (reduce_block(flaws, Plus()) != 0) {
        if (threadIdx.x == 0) tokens[row] = 0xffffffff;
        return;
    }

    // Of the weights that are at least the float with the bits `bound`.
    const auto mass = [&](u32 first, u32 end, u32 bound) {
        float sum = 0;
        ROLLED for (u32 col = first + threadIdx.x; col < end; col += blockDim.x) {
            const float below = logits[col] - top;
            const float weight = below == 0 ? 1 : temperature == 0 ? 0 : exponential(__fdividef(below, temperature));
            sum += __float_as_uint(weight) >= bound ? weight : 0;
        }
        return reduce_block(sum, Plus());
    };
    u32 bound = 0, first = 0, end = cols;
    const float wanted = top_p * mass(0, cols, 0);
    ROLLED for (u32 bit = top_p < 1 && temperature != 0 ? 1 << 29 : 0; bit > 0; bit /= 2) {
        if (mass(0, cols, bound | bit) >= wanted) bound |= bit;
    }
    float rest = temperature == 0 ? 0 : draw * mass(0, cols, bound);
    while (end - first > 1) {
        const u32 middle = first + (end - first) / 2;
        const float left = mass(first, middle, bound);
        // Sums in another order differ, and must not lead to a token of no weight.
        if (rest < left || mass(middle, end, bound) == 0) end = middle;
        else first = middle, rest -= left;
    }
    if (threadIdx.x == 0) tokens[row] = first;
}
#endif
