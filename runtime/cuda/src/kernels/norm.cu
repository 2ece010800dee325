// RMS and layer normalization. Threads sweep their channels more than once; the later sweeps find them in the cache.

// `ftc_ir::op::Norm`. A block takes a whole row. If a row has several runs, each warp of a block takes one.
struct Norm {
    Rows rows;
    u32 runs, cols;
    // `offset` is added to each element of the weight.
    float eps, offset;
    u32 centered;

    INLINE u32 run() const { return runs == 1 ? 0 : (blockIdx.y * blockDim.x + threadIdx.x) / 32; }
    INLINE u64 number() const { return u64(blockIdx.x) * runs + run(); }
    template <class U> INLINE U* run_in(Strided<U> matrix) const {
        return matrix.data ? matrix.at(number() * cols, blockIdx.x) : nullptr;
    }

    template <class F> INLINE void sweep(F body) const {
        if (runs == 1) across_block(cols, body);
        else
            by_width(cols, [&](auto zeros) {
            ROLLED for (u32 col = lane() * zeros.WIDTH; col < cols; col += 32 * zeros.WIDTH)
                    body(zeros, col);
            });
    }

    template <class V> INLINE V weights(V v, const T* from) const {
        v = v.load(from);
        return v.of([&](int i) { return v[i] + offset; });
    }

    INLINE float mean(float own) const {
        return (runs == 1 ? reduce_block(own, Plus()) : reduce_lanes<32>(own, Plus())) / cols;
    }
    INLINE float factor(float own_squares) const { return 1 / sqrtf(mean(own_squares) + eps); }

    // Whether there is a run to normalize. If there is one to clear instead, this clears it.
    INLINE bool begin(T* out) const {
        if (run() >= runs) return false;
        if (blockIdx.x < rows.live()) return true;
        if (out) sweep([&](auto zeros, u32 col) { zeros.store(out + col); });
        return false;
    }

    // It has a sweep of its own, as a mean far above the deviations would drown them in the elements' squares.
    INLINE float center(const T* __restrict__ x) const {
        if (!centered) return 0;
        float sum = 0;
        sweep([&](auto v, u32 col) {
            v = v.load(x + col);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                sum += v[i];
        });
        return mean(sum);
    }

    // The center and the factor.
    INLINE Vec<2> statistics(const T* __restrict__ x) const {
        const float middle = center(x);
        float squares = 0;
        sweep([&](auto v, u32 col) {
            v = v.load(x + col);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                squares += (v[i] - middle) * (v[i] - middle);
        });
        return {middle, factor(squares)};
    }
};

// `bias` may be null.
KERNEL(SWEEP_THREADS) norm_forward(Norm op, Strided<const T> input, const T* __restrict__ weight,
                                   const T* __restrict__ bias, Strided<T> output) {
    const T* __restrict__ x = op.run_in(input);
    T* __restrict__ out = op.run_in(output);
    if (!op.begin(out)) return;
    const auto statistics = op.statistics(x);
    op.sweep([&](auto v, u32 col) {
        const auto values = v.load(x + col), weights = op.weights(v, weight + col);
        if (bias) v = v.load(bias + col);
        v.of([&](int i) { return (values[i] - statistics[0]) * statistics[1] * weights[i] + v[i]; }).store(out + col);
    });
}

// With `n` the normalized run and `dn = dy · weight`: `dx = (dn - n · mean(dn · n)) · factor`, where a layer norm
// centers `dn` too. `residual` may be null.
KERNEL(SWEEP_THREADS) norm_grad(Norm op, Strided<const T> gradient, Strided<const T> input, const T* __restrict__ weight,
                                Strided<const T> residual, Strided<T> output) {
    const T *__restrict__ dy = op.run_in(gradient), *__restrict__ x = op.run_in(input),
                          *__restrict__ addend = op.run_in(residual);
    T* __restrict__ out = op.run_in(output);
    if (!op.begin(out)) return;
    const float center = op.center(x);
    float squares = 0, products = 0, sum = 0;
    op.sweep([&](auto v, u32 col) {
        const auto gradients = v.load(dy + col), values = v.load(x + col),
                   weights = op.weights(v, weight + col);
        UNROLL for (int i = 0; i < v.WIDTH; i++) {
            const float deviation = values[i] - center, weighted = gradients[i] * weights[i];
            squares += deviation * deviation, products += weighted * deviation, sum += weighted;
        }
    });
    const float factor = op.factor(squares), along = op.mean(products) * factor,
                shared = op.centered ? op.mean(sum) : 0;
    op.sweep([&](auto v, u32 col) {
        const auto gradients = v.load(dy + col), values = v.load(x + col),
                   weights = op.weights(v, weight + col);
        if (addend) v = v.load(addend + col);
        v.of([&](int i) {
             return (gradients[i] * weights[i] - shared - (values[i] - center) * factor * along) * factor + v[i];
         }).store(out + col);
    });
}

KERNEL(SWEEP_THREADS) norm_statistics(Norm op, const T* x, float* out) {
    if (!op.begin(nullptr)) return;
    const auto statistics = op.statistics(x + op.number() * op.cols);
    if ((op.runs == 1 ? threadIdx.x : lane()) == 0) statistics.store(out + 2 * op.number());
}

// Row `blockIdx.y` of `out` gets the sum of every `gridDim.y`th run of `dy`, each times that of `x` normalized by its
// statistics if there is an `x`. Runs are `pitch` apart.
KERNEL(SWEEP_THREADS) column_sums(Rows rows, u32 runs, u32 cols, u32 pitch, const T* __restrict__ dy,
                                  const T* __restrict__ x, const float* __restrict__ statistics, const float* start,
                                  float* out) {
    const u32 live = rows.live() * runs;
    by_width(cols | pitch, [&](auto zeros) {
        across_grid(cols, zeros, [&](auto total, u64 col) {
            if (start) total = total.load(start + col);
#pragma unroll 4
            for (u32 run = blockIdx.y; run < live; run += gridDim.y) {
                const u64 at = u64(run) * pitch + col;
                const auto gradients = total.load(dy + at), values = x ? total.load(x + at) : zeros;
                const auto own = x ? Vec<2>::load(statistics + 2 * run) : Vec<2>{};
                UNROLL for (int i = 0; i < total.WIDTH; i++)
                    total[i] += gradients[i] * (x ? (values[i] - own[0]) * own[1] : 1);
            }
            total.store(out + u64(blockIdx.y) * cols + col);
        });
    });
}
