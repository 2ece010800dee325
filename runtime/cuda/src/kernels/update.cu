// One step of an optimizer's formula over a flat f32 group. `T` is the type of the working copy.

struct Update {
    u64 length;
    // The masters, then the moments. Those that the optimizer lacks are null.
    float* state[RESULTS];
    float* gradient;
    // Null if the masters are what kernels read.
    T* working;
    const Scalars* scalars;
    double betas[RESULTS - 1];
    u64 decay_end;
};

// `1 - beta^step`. In f32 the subtraction would lose most digits in the first steps.
INLINE float bias_correction(double beta, u64 step) {
    double power = 1;
    for (; step; step /= 2, beta *= beta) power *= step % 2 ? beta : 1;
    return float(1 - power);
}

KERNEL(SWEEP_THREADS) UPDATE(Update op) {
    const Scalars* scalars = op.scalars;
    const float scale = scalars->gradient_scale, rate = scalars->learning_rate;
    const float first = bias_correction(op.betas[0], scalars->step), second = bias_correction(op.betas[1], scalars->step);
    const u64 shard_start = scalars->shard * op.length;
    by_width<4>(op.length, [&](auto zeros) {
        using V = decltype(zeros);
        across_grid(op.length, zeros, [&](V, u64 at) {
            V state[RESULTS] = {};
            UNROLL for (int part = 0; part < RESULTS; part++)
                if (op.state[part]) state[part] = V::load(op.state[part] + at);
            const V gradient = V::load(op.gradient + at);
            UNROLL for (int i = 0; i < V::WIDTH; i++) {
                const float decays = shard_start + at + i < op.decay_end;
                const auto stepped =
                    formula({{state[0][i], state[1][i], state[2][i], gradient[i] * scale, rate, decays, first, second}});
                UNROLL for (int part = 0; part < RESULTS; part++)
                    state[part][i] = stepped[part];
            }
            UNROLL for (int part = 0; part < RESULTS; part++)
                if (op.state[part]) state[part].store(op.state[part] + at);
            zeros.store(op.gradient + at);
            if (op.working) state[0].store(op.working + at);
        });
    });
}
