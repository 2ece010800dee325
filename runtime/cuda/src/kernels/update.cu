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
    u32 scales_gradient;
};

// `1 - beta^step`. In f32 the subtraction would lose most digits in the first steps.
INLINE float bias_correction(double beta, u64 step) {
    double power = 1;
    for (; step; step /= 2, beta *= beta) power *= step % 2 ? beta : 1;
    return float(1 - power);
}

// What is the same for every weight.
struct Coefficients {
    float scale, rate, first, second;
    u64 shard_start;

    INLINE explicit Coefficients(const Update& op)
        : scale(op.scales_gradient ? op.scalars->gradient_scale : 1), rate(op.scalars->learning_rate),
          first(bias_correction(op.betas[0], op.scalars->step)), second(bias_correction(op.betas[1], op.scalars->step)),
          shard_start(op.scalars->shard * op.length) {}
};

// Takes the weights from `at` on one step further. The caller loads and stores their moments.
template <class V> INLINE void step(const Update& op, const Coefficients& all, u64 at, V (&state)[RESULTS]) {
    const V gradient = V::load(op.gradient + at);
    state[0] = V::load(op.state[0] + at);
    UNROLL for (int i = 0; i < V::WIDTH; i++) {
        const float decays = all.shard_start + at + i < op.decay_end;
        const auto stepped = formula(
            {{state[0][i], state[1][i], state[2][i], gradient[i] * all.scale, all.rate, decays, all.first, all.second}});
        UNROLL for (int part = 0; part < RESULTS; part++)
            state[part][i] = stepped[part];
    }
    state[0].store(op.state[0] + at);
    V{}.store(op.gradient + at);
    if (op.working) state[0].store(op.working + at);
}

KERNEL(SWEEP_THREADS) UPDATE(Update op) {
    const Coefficients all(op);
    by_width<4>(op.length, [&](auto zeros) {
        using V = decltype(zeros);
        across_grid(op.length, zeros, [&](V, u64 at) {
            V state[RESULTS] = {};
            UNROLL for (int part = 1; part < RESULTS; part++)
                if (op.state[part]) state[part] = V::load(op.state[part] + at);
            step(op, all, at, state);
            UNROLL for (int part = 1; part < RESULTS; part++)
                if (op.state[part]) state[part].store(op.state[part] + at);
        });
    });
}

// A block of `ftc_reference::moments`, of which each lane of a warp has two codes.
struct Block {
    u16 pairs[32];
    float scale;

    template <bool MEAN> INLINE Vec<2> decode() const {
        const u32 pair = pairs[lane()];
        return Vec<2>::of([&](int i) {
            const u8 code = pair >> 8 * i;
            const float root = scale * (MEAN ? float(int(code ^ 128) - 128) : float(code));
            return MEAN ? root * fabsf(root) : (root * root) * (root * root);
        });
    }

    template <bool MEAN> INLINE void encode(Vec<2> values, u32 step) {
        constexpr float TOP = MEAN ? 127 : 255;
        const auto roots = Vec<2>::of(
            [&](int i) { return MEAN ? copysignf(sqrtf(fabsf(values[i])), values[i]) : sqrtf(sqrtf(values[i])); });
        const float largest = reduce_lanes<32>(max(fabsf(roots[0]), fabsf(roots[1])), Larger());
        const float factor = largest > 0 ? TOP / largest : 0;
        u32 pair = 0;
        UNROLL for (int i = 0; i < 2; i++) {
            const float dither = (step * 39 + 23 * (2 * lane() + i)) % 64 / 64.f + 1 / 128.f;
            const int code = __float2int_rd(roots[i] * factor + dither);
            pair |= u32(MEAN ? code & 255 : max(code, int(roots[i] > 0))) << 8 * i;
        }
        pairs[lane()] = pair;
        if (lane() == 0) scale = largest / TOP;
    }
};

KERNEL(SWEEP_THREADS) update_8_bit(Update op) {
    const Coefficients all(op);
    across_grid(op.length, Vec<2>{}, [&](Vec<2>, u64 at) {
        Block &mean = reinterpret_cast<Block*>(op.state[1])[at / 64], &variance = reinterpret_cast<Block*>(op.state[2])[at / 64];
        Vec<2> state[RESULTS] = {{}, mean.decode<true>(), variance.decode<false>()};
        step(op, all, at, state);
        mean.encode<true>(state[1], op.scalars->step);
        variance.encode<false>(state[2], op.scalars->step);
    });
}
