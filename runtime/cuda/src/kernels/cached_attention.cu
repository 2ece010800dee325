// Attention over the cache. The keys that a token sees are shared among several warps, so that one token fills the
// device, and a second kernel puts their parts together.

// A block copies a token's keys and values to its row of the cache.
KERNEL(SWEEP_THREADS) cache_keys(Rows rows, u32 cols, u32 room, const T* k, const T* v, const u32* places,
                                 const u32* positions, const Gap* gaps, T* cache, Scalars* scalars) {
    if (blockIdx.x >= rows.live()) return;
    const u32 place = places[blockIdx.x], skipped = gaps ? gaps[blockIdx.x].size() : 0;
    if (!check_index(place, u64(positions[blockIdx.x]) + skipped <= place ? room : 0, scalars)) return;
    cache += u64(place) * 2 * cols;
    copy_row(k + row_offset(cols), cache, cols);
    copy_row(v + row_offset(cols), cache + cols, cols);
}

// A warp has one head of one token. Neighbouring warps have heads that share their keys.
struct CachedHeads {
    Rows rows;
    const u32 *places, *positions;
    // Null unless prompts are shared.
    const Gap* gaps;
    // For each head and share: the weighted values, the largest score, and the sum of the weights.
    float* parts;
    u32 heads, head_size, window, room, shares;

    static INLINE u32 number() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }
    INLINE u32 token() const { return number() / heads; }
    INLINE Gap gap() const { return gaps ? gaps[token()] : Gap{}; }
    // Keys are counted by their positions. A token with a bad place has none.
    INLINE u32 end() const {
        if (token() >= rows.live() || places[token()] >= room) return 0;
        return u64(positions[token()]) + gap().size() <= places[token()] ? positions[token()] + 1 : 0;
    }
    INLINE u32 seen() const { return min(end(), window); }
    INLINE u32 share_keys() const { return max((seen() + shares - 1) / shares, LEAST_KEYS); }
    INLINE float* part(u32 share) const { return parts + (u64(number()) * shares + share) * (head_size + 2); }
};

// The lanes lie across a head's channels, so a key is one load of the warp's. BATCH keys are under way at a time.
KERNEL(SWEEP_THREADS, 2) cached_attention(CachedHeads op, u32 kv_heads, float scale, Cap cap, const T* q, const T* cache) {
    const u32 first = op.end() - op.seen() + blockIdx.y * op.share_keys(), end = min(first + op.share_keys(), op.end());
    if (first >= end) return;
    const Gap gap = op.gap();
    const u32 cols = kv_heads * op.head_size, start = op.places[op.token()] - op.positions[op.token()] - gap.size();
    cache += op.number() % op.heads / (op.heads / kv_heads) * op.head_size;
    by_width<4>(op.head_size, [&](auto zeros) {
        using V = decltype(zeros);
        constexpr int W = V::WIDTH, PIECES = MAX_HEAD_SIZE / (32 * W), BATCH = W == 1 ? 1 : 4;
        const auto own_pieces = [&](auto body) {
            UNROLL for (int piece = 0; piece < PIECES; piece++) {
                if ((piece * 32 + lane()) * W < op.head_size) body(piece, (piece * 32 + lane()) * W);
            }
        };
        V query[PIECES] = {}, sums[PIECES] = {};
        own_pieces([&](int piece, u32 channel) { query[piece] = V::load(q + u64(op.number()) * op.head_size + channel); });
        float top = LOWEST, total = 0;
        ROLLED for (u32 key = first; key < end; key += BATCH) {
            const auto row = [&](int i) {
                const u32 unshared = start + min(key + i, end - 1);
                return cache + u64(unshared < gap.first ? unshared : unshared + gap.size()) * 2 * cols;
            };
            Vec<BATCH> scores = {};
            own_pieces([&](int piece, u32 channel) {
                UNROLL for (int i = 0; i < BATCH; i++) {
                    const V keys = V::load(row(i) + channel);
                    UNROLL for (int j = 0; j < W; j++)
                        scores[i] += query[piece][j] * keys[j];
                }
            });
            const float before = top;
            UNROLL for (int i = 0; i < BATCH; i++) {
                scores[i] = cap(scale * reduce_lanes<32>(scores[i], Plus()));
                top = max(top, scores[i]);
            }
            const float fade = exponential(before - top);
            total *= fade;
            UNROLL for (int i = 0; i < BATCH; i++) {
                scores[i] = key + i < end ? exponential(scores[i] - top) : 0;
                total += scores[i];
            }
            own_pieces([&](int piece, u32 channel) {
                sums[piece] = V::of([&](int j) { return sums[piece][j] * fade; });
                UNROLL for (int i = 0; i < BATCH; i++) {
                    const V values = V::load(row(i) + cols + channel);
                    sums[piece] = V::of([&](int j) { return sums[piece][j] + scores[i] * values[j]; });
                }
            });
        }
        float* part = op.part(blockIdx.y);
        own_pieces([&](int piece, u32 channel) {
            UNROLL for (int j = 0; j < W; j++)
                part[channel + j] = sums[piece][j];
        });
        if (lane() == 0) part[op.head_size] = top, part[op.head_size + 1] = total;
    });
}

// A thread makes one channel. `sinks` is null if the heads have none.
KERNEL(SWEEP_THREADS) cached_attention_finish(CachedHeads op, const T* sinks, T* out) {
    const u32 channel = blockIdx.y * 32 + lane(), count = (op.seen() + op.share_keys() - 1) / op.share_keys();
    if (op.token() >= op.rows.room || channel >= op.head_size) return;
    float top = LOWEST, total = 0, sum = 0;
    for (u32 share = 0; share < count; share++) top = max(top, op.part(share)[op.head_size]);
    for (u32 share = 0; share < count; share++) {
        const float *part = op.part(share), fade = exponential(part[op.head_size] - top);
        total += fade * part[op.head_size + 1], sum += fade * part[channel];
    }
    if (sinks && count > 0) total += exponential(widen(sinks[op.number() % op.heads]) - top);
    out[u64(op.number()) * op.head_size + channel] = narrow<T>(count > 0 ? __fdividef(sum, total) : 0);
}
