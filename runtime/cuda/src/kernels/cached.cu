// The convolution and the scan with a cache, for decoding. They are plain, as a reply's time goes into the products.
// A thread takes one channel of one slot through that slot's tokens.

// The first slot's threads clear the rows beyond the pass.
INLINE void clear_dead_rows(Rows rows, u32 channels, u32 channel, T* y) {
    for (u32 token = rows.live(); blockIdx.y == 0 && token < rows.room; token++)
        y[u64(token) * channels + channel] = narrow<T>(0);
}

KERNEL(SWEEP_THREADS) cached_convolve(Convolution op, const u32* slots, T* cache, T* y) {
    const u32 channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= op.channels) return;
    clear_dead_rows(op.rows, op.channels, channel, y);
    const SlotTokens run(slots, op.rows.live(), blockIdx.y, gridDim.y, op.scalars);
    if (run.end == 0) return;

    Filter<Vec<1>> filter(op, channel);
    cache += u64(blockIdx.y) * op.taps * op.channels;
    UNROLL for (int lag = 0; lag < MAX_TAPS - 1; lag++) {
        if (lag + 1 < op.taps && lag < op.positions[run.first]) filter.window[lag] = {widen(cache[filter.at(lag)])};
    }
    for (u32 token = run.first; token < run.end; token++)
        y[filter.at(token)] = narrow<T>(Activation(op.silu, filter.shift(token, op.positions[token])[0]).value);
    UNROLL for (int lag = 0; lag < MAX_TAPS; lag++) {
        if (lag < op.taps) filter.window[lag].store(cache + filter.at(lag));
    }
}

KERNEL(SWEEP_THREADS) cached_scan(Rows rows, u32 channels, u32 states, const T* x, const T* dt, const T* b, const T* c,
                                  const u32* positions, const T* a_log, const T* d, const u32* slots, float* cache, T* y,
                                  Scalars* scalars) {
    const u32 channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    clear_dead_rows(rows, channels, channel, y);
    const SlotTokens run(slots, rows.live(), blockIdx.y, gridDim.y, scalars);
    if (run.end == 0) return;

    const auto at = [&](u32 row) { return u64(row) * channels + channel; };
    cache += u64(blockIdx.y) * states * channels;
    using States = Vec<MAX_STATES>;
    const auto a = States::of([&](int n) { return n < states ? -expf(widen(a_log[u64(channel) * states + n])) : 0; });
    auto h = States::of([&](int n) { return n < states && positions[run.first] > 0 ? cache[at(n)] : 0; });
    for (u32 token = run.first; token < run.end; token++) {
        const float raw = widen(dt[at(token)]), input = widen(x[at(token)]);
        const float step = fmaxf(raw, 0) + log1pf(exponential(-fabsf(raw)));
        float sum = widen(d[channel]) * input;
        UNROLL for (int n = 0; n < MAX_STATES; n++) {
            if (n >= states) continue;
            const u64 mix = u64(token) * states + n;
            h[n] = (positions[token] > 0 ? exponential(a[n] * step) * h[n] : 0) + step * input * widen(b[mix]);
            sum += h[n] * widen(c[mix]);
        }
        y[at(token)] = narrow<T>(sum);
    }
    UNROLL for (int n = 0; n < MAX_STATES; n++) {
        if (n < states) cache[at(n)] = h[n];
    }
}
