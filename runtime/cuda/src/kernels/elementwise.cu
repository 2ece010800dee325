// Ops that treat each element by itself.

struct Map {
    Rows rows;
    u64 cols;
    const T* in[3];
    void* out[2];
    float factor;
};

// `formula` takes an element of each operand, and gives one of each result as a `Vec`.
template <int OPERANDS, class Result = T, class F> INLINE void map(const Map& op, F formula) {
    constexpr int RESULTS = decltype(formula(0, 0, 0))::WIDTH;
    const u64 live = op.rows.live() * op.cols;
    by_width(op.cols, [&](auto zeros) {
        using V = decltype(zeros);
        across_grid(op.rows.room * op.cols, zeros, [&](V, u64 at) {
            V in[3] = {}, out[RESULTS] = {};
            if (at < live) {
                UNROLL for (int operand = 0; operand < OPERANDS; operand++)
                    in[operand] = V::load(op.in[operand] + at);
                UNROLL for (int i = 0; i < V::WIDTH; i++) {
                    const auto results = formula(in[0][i], in[1][i], in[2][i]);
                    UNROLL for (int result = 0; result < RESULTS; result++)
                        out[result][i] = results[result];
                }
            }
            UNROLL for (int result = 0; result < RESULTS; result++)
                out[result].store(static_cast<Result*>(op.out[result]) + at);
        });
    });
}

// `x · σ(inner)`, where `inner` is a function of `x` with the slope `rise`.
struct Gated {
    float value, slope;

    // σ(|inner|) and σ(-|inner|) come from one exponential, which cannot overflow, and with no subtraction from 1.
    INLINE Gated(float x, float inner, float rise) {
        const float small = exponential(-fabsf(inner)), high = __fdividef(1, 1 + small), low = small * high;
        const float sigmoid = inner >= 0 ? high : low;
        value = x * sigmoid;
        slope = sigmoid + x * high * low * rise;
    }
};

INLINE Gated Silu(float x) { return {x, x, 1}; }

// `Activation::GELU_TANH`. The gate is 0 or 1 long before the limit, which keeps an infinite rise from multiplying 0.
INLINE Gated GeluTanh(float x) {
    constexpr float LINEAR = 1.5957692f, CUBIC = 0.071354814f;
    const float square = fminf(x * x, 256);
    return {x, x * (LINEAR + CUBIC * square), LINEAR + 3 * CUBIC * square};
}

// The normal distribution's Φ and its density.
INLINE float share_below(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
INLINE float density(float x) { return 0.39894228f * exponential(-0.5f * x * x); }

#define MAP(name, operands, Result, ...) \
    KERNEL(SWEEP_THREADS) name(Map op) { \
        map<operands, Result>(op, [&](float a, float b, float c) { return __VA_ARGS__; }); \
    }

MAP(zero, 0, T, Vec<1>{0})
MAP(cast_to_f32, 1, f32, Vec<1>{a})
MAP(cast_to_bf16, 1, bf16, Vec<1>{a})
MAP(cast_to_f16, 1, f16, Vec<1>{a})
MAP(add, 2, T, Vec<1>{a + b})
MAP(mul, 2, T, Vec<1>{a * b})
MAP(scale, 1, T, Vec<1>{op.factor * a})
MAP(silu, 1, T, Vec<1>{Silu(a).value})
MAP(silu_grad, 2, T, Vec<1>{a * Silu(b).slope})
MAP(relu, 1, T, Vec<1>{a < 0 ? 0 : a})
MAP(relu_grad, 2, T, Vec<1>{a * (b > 0 ? 1 : b <= 0 ? 0 : b)})
MAP(gelu, 1, T, Vec<1>{a * share_below(a)})
MAP(gelu_grad, 2, T, Vec<1>{a * (share_below(b) + b * density(b))})
MAP(gelu_tanh, 1, T, Vec<1>{GeluTanh(a).value})
MAP(gelu_tanh_grad, 2, T, Vec<1>{a * GeluTanh(b).slope})
MAP(swiglu, 2, T, Vec<1>{Silu(a).value * b})
MAP(swiglu_grad, 3, T, Vec<2>{a * c * Silu(b).slope, a * Silu(b).value})

KERNEL(SWEEP_THREADS) not_finite(Rows rows, u64 cols, const T* x, u32* flag) {
    bool found = false;
    by_width(cols, [&](auto zeros) {
        across_grid(rows.live() * cols, zeros, [&](auto values, u64 at) {
            values = values.load(x + at);
            UNROLL for (int i = 0; i < values.WIDTH; i++)
                found |= !(fabsf(values[i]) <= -LOWEST);
        });
    });
    if (__any_sync(WHOLE_WARP, found) && lane() == 0) atomicOr(flag, 1u);
}
