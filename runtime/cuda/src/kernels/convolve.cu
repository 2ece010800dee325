// The causal convolution. A thread takes a few channels through a run of tokens, with its window in registers.

// SiLU, or nothing.
struct Activation {
    float value, slope;

    INLINE Activation(bool silu, float x)
        : value(silu ? x * Sigmoid(x) : x), slope(silu ? Sigmoid(x) + value * Sigmoid(-x) : 1) {}
};

struct Convolution {
    Rows rows;
    u32 channels, taps, silu;
    const T* x;
    const u32* positions;
    const T* weight;
    // May be null.
    const T* bias;
    Scalars* scalars;
};

template <class V> struct Filter {
    const Convolution& op;
    u32 channel;
    // Both by how many tokens they look back.
    V weights[MAX_TAPS], window[MAX_TAPS] = {};
    V bias = {};

    INLINE Filter(const Convolution& op, u32 channel) : op(op), channel(channel) {
        UNROLL for (int lag = 0; lag < MAX_TAPS; lag++) {
            weights[lag] = V::of([&](int i) { return lag < op.taps ? widen(op.weight[place(i, lag)]) : 0; });
        }
        if (op.bias) bias = V::load(op.bias + channel);
    }

    INLINE u64 place(int i, int lag) const { return u64(channel + i + 1) * op.taps - 1 - lag; }
    INLINE u64 at(u32 token) const { return u64(token) * op.channels + channel; }

    // Fills the window as the token before `first` leaves it.
    INLINE void start(u32 first) {
        UNROLL for (int lag = 0; lag < MAX_TAPS - 1; lag++) {
            if (lag < first) window[lag] = V::load(op.x + at(first - 1 - lag));
        }
    }

    // Moves on to `token`, and returns the sum before any activation.
    INLINE V advance(u32 token, u32 position) {
        if (position > token) op.scalars->refuse_index();
        return shift(token, position);
    }

    // The same, in a pass that may start inside a record.
    INLINE V shift(u32 token, u32 position) {
        UNROLL for (int lag = MAX_TAPS - 1; lag > 0; lag--) window[lag] = lag <= position ? window[lag - 1] : V{};
        window[0] = V::load(op.x + at(token));
        V sum = bias;
        UNROLL for (int lag = 0; lag < MAX_TAPS; lag++) sum = V::of([&](int i) { return sum[i] + weights[lag][i] * window[lag][i]; });
        return sum;
    }
};

// Calls `body(zeros, filter, first, live end, end)` with this thread's channels and run.
template <class F> INLINE void across_runs(const Convolution& op, F body) {
    by_width<CONVOLVE_WIDTH>(op.channels, [&](auto zeros) {
        const u32 channel = (blockIdx.y * blockDim.x + threadIdx.x) * zeros.WIDTH, first = blockIdx.x * RUN;
        if (channel >= op.channels) return;
        const u32 end = min(first + RUN, op.rows.room), live_end = max(min(end, op.rows.live()), first);
        Filter<decltype(zeros)> filter(op, channel);
        if (first < live_end) filter.start(first);
        body(zeros, filter, first, live_end, end);
    });
}

KERNEL(CONVOLVE_THREADS, 1) convolve(Convolution op, T* __restrict__ y) {
    across_runs(op, [&](auto zeros, auto& filter, u32 first, u32 live_end, u32 end) {
#pragma unroll 4
        for (u32 token = first; token < live_end; token++) {
            const auto sum = filter.advance(token, op.positions[token]);
            zeros.of([&](int i) { return Activation(op.silu, sum[i]).value; }).store(y + filter.at(token));
        }
        ROLLED for (u32 token = live_end; token < end; token++) zeros.store(y + filter.at(token));
    });
}

// Row `blockIdx.x` of each of the two sums, which may be null, gets the run's share of a parameter's gradient.
KERNEL(CONVOLVE_THREADS) convolve_grad(Convolution op, const T* __restrict__ dy, T* __restrict__ dx, float* weight_sums, float* bias_sums) {
    across_runs(op, [&](auto zeros, auto& filter, u32 first, u32 live_end, u32 end) {
        using V = decltype(zeros);
        // `owed[lag]` gathers the gradient of the token `lag` before the one in hand. So it goes on past the run's end.
        V owed[MAX_TAPS] = {}, dweights[MAX_TAPS] = {}, dbias = {};
        const u32 live = op.rows.live(), stop = first < live_end ? live_end + MAX_TAPS - 1 : first;
#pragma unroll 4
        for (u32 token = first; token < stop; token++) {
            UNROLL for (int lag = MAX_TAPS - 1; lag > 0; lag--) owed[lag] = owed[lag - 1];
            owed[0] = zeros;
            if (token < live) {
                const u32 position = op.positions[token];
                const V sum = filter.advance(token, position), gradients = V::load(dy + filter.at(token));
                UNROLL for (int i = 0; i < V::WIDTH; i++) {
                    const float dsum = gradients[i] * Activation(op.silu, sum[i]).slope, own = token < end ? dsum : 0;
                    dbias[i] += own;
                    UNROLL for (int lag = 0; lag < MAX_TAPS; lag++) {
                        if (lag <= position) owed[lag][i] += dsum * filter.weights[lag][i];
                        dweights[lag][i] += own * filter.window[lag][i];
                    }
                }
            }
            if (token >= first + MAX_TAPS - 1) owed[MAX_TAPS - 1].store(dx + filter.at(token - (MAX_TAPS - 1)));
        }
        ROLLED for (u32 token = live_end; token < end; token++) zeros.store(dx + filter.at(token));

        if (bias_sums) dbias.store(bias_sums + filter.at(blockIdx.x));
        if (!weight_sums) return;
        weight_sums += u64(blockIdx.x) * op.channels * op.taps;
        UNROLL for (int lag = 0; lag < MAX_TAPS; lag++) {
            UNROLL for (int i = 0; i < V::WIDTH; i++) {
                if (lag < op.taps) weight_sums[filter.place(i, lag)] = dweights[lag][i];
            }
        }
    });
}
