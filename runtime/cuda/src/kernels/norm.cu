// RMS normalization. A block sweeps its row twice; the second sweep finds it in the cache.

INLINE float inverse_root(float own_squares, u32 cols, float eps) {
    return 1 / sqrtf(reduce_block(own_squares, Plus()) / cols + eps);
}

INLINE float inverse_root(const T* __restrict__ x, u32 cols, float eps) {
    float squares = 0;
    across_block(cols, [&](auto v, u32 col) {
        v = v.load(x + col);
        UNROLL for (int i = 0; i < v.WIDTH; i++)
            squares += v[i] * v[i];
    });
    return inverse_root(squares, cols, eps);
}

KERNEL(SWEEP_THREADS) rms_norm(Rows rows, u32 cols, float eps, const T* __restrict__ x, const T* __restrict__ weight,
                               T* __restrict__ out) {
    x += row_offset(cols), out += row_offset(cols);
    if (blockIdx.x >= rows.live()) return clear_row(out, cols);
    const float factor = inverse_root(x, cols, eps);
    across_block(cols, [&](auto v, u32 col) {
        const auto values = v.load(x + col), weights = v.load(weight + col);
        v.of([&](int i) { return values[i] * factor * weights[i]; }).store(out + col);
    });
}

// With `n = x · factor` and `dn = dy · weight`: `dx = (dn - n · mean(dn · n)) · factor`. `addend` may be null.
KERNEL(SWEEP_THREADS) rms_norm_grad(Rows rows, u32 cols, float eps, const T* __restrict__ dy, const T* __restrict__ x,
                                    const T* __restrict__ weight, const T* __restrict__ addend, T* __restrict__ out) {
    const u64 row = row_offset(cols);
    if (blockIdx.x >= rows.live()) return clear_row(out + row, cols);
    float squares = 0, products = 0;
    across_block(cols, [&](auto v, u32 col) {
        const auto gradients = v.load(dy + row + col), values = v.load(x + row + col), weights = v.load(weight + col);
        UNROLL for (int i = 0; i < v.WIDTH; i++) {
            squares += values[i] * values[i];
            products += gradients[i] * weights[i] * values[i];
        }
    });
    const float factor = inverse_root(squares, cols, eps), mean = reduce_block(products, Plus()) * factor / cols;
    across_block(cols, [&](auto v, u32 col) {
        const auto gradients = v.load(dy + row + col), values = v.load(x + row + col), weights = v.load(weight + col);
        if (addend) v = v.load(addend + row + col);
        v.of([&](int i) {
             return (gradients[i] * weights[i] - values[i] * factor * mean) * factor + v[i];
         }).store(out + row + col);
    });
}

KERNEL(SWEEP_THREADS) rms_norm_factors(Rows rows, u32 cols, float eps, const T* x, float* factors) {
    if (blockIdx.x >= rows.live()) return;
    const float factor = inverse_root(x + row_offset(cols), cols, eps);
    if (threadIdx.x == 0) factors[blockIdx.x] = factor;
}

// Row `blockIdx.y` of `out` gets the sum of every `gridDim.y`th row of `dy`, or of `dy · x · factors` if there is an
// `x`.
KERNEL(SWEEP_THREADS) column_sums(Rows rows, u32 cols, const T* __restrict__ dy, const T* __restrict__ x,
                                  const float* __restrict__ factors, const float* start, float* out) {
    const u32 live = rows.live();
    by_width(cols, [&](auto zeros) {
        across_grid(cols, zeros, [&](auto total, u64 col) {
            if (start) total = total.load(start + col);
#pragma unroll 4
            for (u32 row = blockIdx.y; row < live; row += gridDim.y) {
                const u64 at = u64(row) * cols + col;
                const auto gradients = total.load(dy + at), values = x ? total.load(x + at) : zeros;
                const float factor = x ? factors[row] : 0;
                UNROLL for (int i = 0; i < total.WIDTH; i++)
                    total[i] += gradients[i] * (x ? values[i] * factor : 1);
            }
            total.store(out + u64(blockIdx.y) * cols + col);
        });
    });
}
