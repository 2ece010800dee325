// The mixers of tokens with a cache, for decoding. They are plain, as a reply's time goes into the products.

// A block copies a token's keys and values to the row of its position.
KERNEL(SWEEP_THREADS) cache_keys(Rows rows, u32 cols, u32 room, const T* k, const T* v, const u32* positions, T* cache,
                                 Scalars* scalars) {
    if (blockIdx.x >= rows.live()) return;
    const u32 position = positions[blockIdx.x];
    if (!check_index(position, position == u64(positions[0]) + blockIdx.x ? room : 0, scalars)) return;
    cache += u64(position) * 2 * cols;
    copy_row(k + row_offset(cols), cache, cols);
    copy_row(v + row_offset(cols), cache + cols, cols);
}

// A block has one head of one token, and makes a channel for each of its threads. It takes as many keys at a time as it
// has threads: each thread scores one key, and then adds up one channel of their values.
KERNEL(SWEEP_THREADS) cached_attention(Rows rows, u32 heads, u32 kv_heads, u32 head_size, u32 window, u32 room,
                                       float scale, Cap cap, const T* q, const u32* positions, const T* sinks,
                                       const T* cache, T* out) {
    __shared__ float query[MAX_HEAD_SIZE], weights[SWEEP_THREADS];
    const u32 token = blockIdx.x / heads, head = blockIdx.x % heads, channel = blockIdx.y * blockDim.x + threadIdx.x;
    const bool owns = channel < head_size;
    q += row_offset(head_size), out += row_offset(head_size);
    if (token >= rows.live() || positions[token] >= room) {
        if (owns) out[channel] = narrow<T>(0);
        return;
    }
    for (u32 i = threadIdx.x; i < head_size; i += blockDim.x) query[i] = widen(q[i]);
    __syncthreads();

    const u32 end = positions[token] + 1, cols = kv_heads * head_size;
    const T* keys = cache + head / (heads / kv_heads) * head_size;
    float top = LOWEST, total = 0, sum = 0;
    for (u32 first = end - min(end, window); first < end; first += blockDim.x) {
        const u32 count = min(end - first, blockDim.x);
        const T* tile = keys + u64(first) * 2 * cols;
        float score = LOWEST;
        if (threadIdx.x < count) {
            const T* key = tile + u64(threadIdx.x) * 2 * cols;
            float dot = 0;
            for (u32 i = 0; i < head_size; i++) dot += query[i] * widen(key[i]);
            score = cap(scale * dot);
        }
        const float before = top;
        top = max(top, reduce_block(score, Larger()));
        const float fade = exponential(before - top), weight = exponential(score - top);
        weights[threadIdx.x] = weight;
        // Its barriers also make the weights seen.
        total = total * fade + reduce_block(weight, Plus());
        float share = 0;
        for (u32 i = 0; owns && i < count; i++) share += weights[i] * widen(tile[u64(i) * 2 * cols + cols + channel]);
        sum = sum * fade + share;
    }
    if (sinks) total += exponential(widen(sinks[head]) - top);
    if (owns) out[channel] = narrow<T>(__fdividef(sum, total));
}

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
