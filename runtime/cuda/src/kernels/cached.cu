// The convolution and the scan with a cache, for decoding. They are plain, as a reply's time goes into the products.

// A thread takes one channel through the tokens.
KERNEL(SWEEP_THREADS) cached_convolve(Convolution op, T* cache, T* y) {
    const u32 channel = blockIdx.x * blockDim.x + threadIdx.x, live = op.rows.live();
    if (channel >= op.channels) return;
    Filter<Vec<1>> filter(op, channel);
    UNROLL for (int lag = 0; lag < MAX_TAPS - 1; lag++) {
        if (live > 0 && lag + 1 < op.taps && lag < op.positions[0]) filter.window[lag] = {widen(cache[filter.at(lag)])};
    }
    for (u32 token = 0; token < op.rows.room; token++) {
        const float sum = token < live ? filter.shift(token, op.positions[token])[0] : 0;
        y[filter.at(token)] = narrow<T>(Activation(op.silu, sum).value);
    }
    UNROLL for (int lag = 0; lag < MAX_TAPS; lag++) {
        if (live > 0 && lag < op.taps) filter.window[lag].store(cache + filter.at(lag));
    }
}

// A thread takes one channel through the tokens.
KERNEL(SWEEP_THREADS) cached_scan(Rows rows, u32 channels, u32 states, const T* x, const T* dt, const T* b, const T* c,
                                  const u32* positions, const T* a_log, const T* d, float* cache, T* y) {
    const u32 channel = blockIdx.x * blockDim.x + threadIdx.x, live = rows.live();
    if (channel >= channels) return;
    const auto at = [&](u32 row) { return u64(row) * channels + channel; };
    for (u32 token = live; token < rows.room; token++) y[at(token)] = narrow<T>(0);
    if (live == 0) return;

    using States = Vec<MAX_STATES>;
    const auto a = States::of([&](int n) { return n < states ? -expf(widen(a_log[u64(channel) * states + n])) : 0; });
    auto h = States::of([&](int n) { return n < states && positions[0] > 0 ? cache[at(n)] : 0; });
    for (u32 token = 0; token < live; token++) {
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
