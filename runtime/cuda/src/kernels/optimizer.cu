// Ops over a flat f32 group. `T` is the type of the working copy.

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

struct Group {
    u64 length;
    float *masters, *gradient;
    // Null if the masters are what kernels read.
    T* working;
    const Scalars* scalars;

    // `step` gives the new masters from the old ones, the scaled gradient and their offset.
    template <class F> INLINE void update(F step) const {
        const float gradient_scale = scalars->gradient_scale;
        by_width<4>(length, [&](auto zeros) {
            across_grid(length, zeros, [&](auto v, u64 at) {
                const auto raw = v.load(gradient + at);
                v = step(v.load(masters + at), v.of([&](int i) { return raw[i] * gradient_scale; }), at);
                v.store(masters + at);
                zeros.store(gradient + at);
                if (working) v.store(working + at);
            });
        });
    }
};

KERNEL(SWEEP_THREADS) sgd(Group group) {
    const float rate = group.scalars->learning_rate;
    group.update([&](auto masters, auto gradient, u64) {
        return masters.of([&](int i) { return masters[i] - rate * gradient[i]; });
    });
}

// `1 - beta^step`. In f32 the subtraction would lose most digits in the first steps.
INLINE float bias_correction(double beta, u64 step) {
    double power = 1;
    for (; step; step /= 2, beta *= beta) power *= step % 2 ? beta : 1;
    return float(1 - power);
}

KERNEL(SWEEP_THREADS) adamw(Group group, float* first, float* second, double beta1, double beta2, float eps,
                            float decay, u64 decay_end) {
    const Scalars* scalars = group.scalars;
    const float rate = scalars->learning_rate, step_size = rate / bias_correction(beta1, scalars->step);
    const float unbias = 1 / bias_correction(beta2, scalars->step);
    const float old1 = float(beta1), new1 = float(1 - beta1), old2 = float(beta2), new2 = float(1 - beta2);
    const u64 shard_start = scalars->shard * group.length;
    group.update([&](auto masters, auto gradient, u64 at) {
        auto mean = masters.load(first + at), square = masters.load(second + at);
        UNROLL for (int i = 0; i < masters.WIDTH; i++) {
            mean[i] = old1 * mean[i] + new1 * gradient[i];
            square[i] = old2 * square[i] + new2 * gradient[i] * gradient[i];
            if (shard_start + at + i < decay_end) masters[i] -= rate * decay * masters[i];
            masters[i] -= step_size * mean[i] / (sqrtf(square[i] * unbias) + eps);
        }
        mean.store(first + at);
        square.store(second + at);
        return masters;
    });
}
