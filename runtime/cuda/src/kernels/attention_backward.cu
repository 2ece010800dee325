// Attention's gradient in two sweeps, one by queries and one by keys. Both make the scores again, which costs 7
// products where atomic sums would cost 5; in return each result has one owner, and its bits never vary.
//
// A warp holds 16 rows of one side. The other side streams past, STEP rows at a time, through BUFFERS buffers.

constexpr int THREADS = 32 * WARPS, ROWS = 16 * WARPS / SLICES, TEAM_ROWS = 16 * TEAM_WARPS;
using Held = HeadTile<ROWS>;
using Streamed = HeadTile<STEP>;
using Scores = Sums<1, STEP / 8>;

// What the sweep by queries learns of one head of one token, and leaves for the sweep by keys.
struct alignas(16) Query {
    // In units of ln 2.
    float lse;
    // `dy · out`, which is the mean of the probabilities' gradients.
    float mean;
    u32 first_key, seed;
};

static_assert(2 * (Held::SIZE + BUFFERS * Streamed::SIZE) * sizeof(T) + BUFFERS * STEP * sizeof(Query) <= SHARED_BYTES);

INLINE Held held(int which) { return {reinterpret_cast<T*>(shared_memory) + which * Held::SIZE}; }
INLINE Streamed streamed(int which, u32 turn) { return {held(2).data + (turn % BUFFERS * 2 + which) * Streamed::SIZE}; }
INLINE Query* streamed_queries(u32 turn) {
    return reinterpret_cast<Query*>(held(2).data + 2 * BUFFERS * Streamed::SIZE) + turn % BUFFERS * STEP;
}

struct Pair {
    Query query;
    u32 token, key;
};

// The probabilities after dropout, and the gradients of the scaled scores.
struct Softmax {
    Scores weights = {}, gradients = {};

    // `pair` says what meets at a place. The first tile of either side holds queries or keys, the second `dy` or
    // values.
    template <class F> INLINE Softmax(const Attention& op, u32 warp_row, u32 turn, F pair) {
        begin_scores(weights, held(0), warp_row, streamed(0, turn));
        begin_scores(gradients, held(1), warp_row, streamed(1, turn));
        await_products(weights, gradients);
        const auto differentiate = [&](auto mask, auto slope, float factor) {
            // Column by column, so that what is known of a streaming query is soon done with.
            UNROLL for (int at = 0; at < STEP / 2; at++) {
                const int strip = at % 2, place = at / 2;
                const auto [query, token, key] = pair(strip, place);
                const bool seen = query.first_key <= key && key <= token;
                const float score = weights(strip, place), weight = seen ? power_of_2(score * factor - query.lse) : 0;
                const float kept = mask(query.seed, key);
                weights(strip, place) = weight * kept;
                gradients(strip, place) = weight * (gradients(strip, place) * kept - query.mean) * slope(score);
            }
        };
        const auto dropped = [&](u32 seed, u32 key) { return op.dropout.keys ? op.dropout.apply(seed, key, 1) : 1; };
        const auto one = [](auto...) { return 1.0f; };
        if (op.cap.limit > 0) {
            op.cap_scores(weights);
            differentiate(dropped, [&](float score) { return op.cap.slope(score); }, LOG2_E);
        } else if (op.dropout.keys) {
            differentiate(dropped, one, op.scale * LOG2_E);
        } else {
            differentiate(one, one, op.scale * LOG2_E);
        }
        if (op.gaps) {
            const u32 last = op.tokens.live() - 1;
            UNROLL for (int at = 0; at < STEP / 2; at++) {
                const int strip = at % 2, place = at / 2;
                const auto [query, token, key] = pair(strip, place);
                if (op.gaps[min(token, last)].hides(key)) weights(strip, place) = gradients(strip, place) = 0;
            }
        }
    }
};

// A quad's work.
INLINE Query describe(const Attention& op, u32 token, u32 head, Heads dys, Heads outs, const float* lse) {
    const T *dy = op.head_of(dys, token, head), *out = op.head_of(outs, token, head);
    float mean = 0;
    by_width(op.head_size, [&](auto v) {
#pragma unroll 4
        for (u32 channel = lane() % 4 * v.WIDTH; channel < op.head_size; channel += 4 * v.WIDTH) {
            const auto gradients = v.load(dy + channel), values = v.load(out + channel);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                mean += gradients[i] * values[i];
        }
    });
    mean = reduce_lanes<4>(mean, Plus());
    return {lse[u64(token) * op.heads + head] * LOG2_E, mean, op.first_key(token),
            op.dropout.keys ? op.seed(token, head) : 0};
}

// The widest heads, and wide ones in f32, need the registers of a whole multiprocessor. Told that one block is enough,
// the compiler does not spill to make room for more.
KERNEL(THREADS, SLICES > 1 || TEAM_WARPS > 1 || WIDTH * sizeof(T) >= 512 ? 1 : 0)
ENTRY(attention_grad_queries)(const __grid_constant__ Attention op, Heads dy, Heads out, const float* lse, Query* notes,
                              Heads dq, Rotation rotation) {
    const QueryTile<ROWS> tile(op);
    const u32 warp_row = 16 * row_group(), warp_token = tile.first + warp_row, channel = slice() * SLICE;
    Sums<1, SLICE / 8> sums = {};

    if (tile.first < tile.end) {
        // Skipping a whole round of the buffers lets a key say which is its own, and registers are too few for a counter.
        const auto after = [&](u32 key) { return op.unskipped(tile.first, key + STEP, BUFFERS * STEP); };
        const auto fetch = [&](u32 key) {
            op.fetch<THREADS>(streamed(0, key / STEP), op.k, key, tile.end, tile.kv_head);
            op.fetch<THREADS>(streamed(1, key / STEP), op.v, key, tile.end, tile.kv_head);
            commit_copies();
        };
        const u32 team_token = tile.first + team_row<16>(warp_row), earliest = op.earliest_key(tile.live(team_token));
        u32 key = op.earliest_key(tile.first) / STEP * STEP;
        op.fetch<THREADS>(held(0), op.q, tile.first, tile.end, tile.head);
        op.fetch<THREADS>(held(1), dy, tile.first, tile.end, tile.head);
        if (BUFFERS > 1) fetch(key);

        Query queries[2];
        UNROLL for (int strip = 0; strip < 2; strip++) {
            const u32 token = warp_token + Scores::row(strip);
            queries[strip] = describe(op, tile.live(token), tile.head, dy, out, lse);
            if (token < tile.end && channel == 0 && lane() % 4 == 0)
                notes[u64(tile.head) * op.tokens.room + token] = queries[strip];
        }

        ROLLED for (; key < tile.end; key = after(key)) {
            if (BUFFERS == 1) {
                __syncthreads();
                fetch(key);
            }
            await_tiles();
            if (BUFFERS > 1 && after(key) < tile.end) fetch(after(key));
            if (team_token >= tile.end || key >= team_token + TEAM_ROWS || key + STEP <= earliest) continue;
            if (op.skips(team_token, key, STEP)) continue;
            Softmax softmax(op, warp_row, key / STEP, [&](int strip, int place) {
                return Pair{queries[strip], warp_token + Scores::row(strip), key + Scores::col(place)};
            });
            begin_mix(sums, softmax.gradients, streamed(0, key / STEP), channel);
            await_products(sums);
        }
    }
    sums.each([&](int strip, int place) { sums(strip, place) *= op.scale; });
    op.store(sums, staging_for_results<16>(held(0).at(warp_row, 0)), dq, warp_token, tile.head, channel, rotation);
}

// A thread has one head of one token. A sink is a score whose value is 0.
KERNEL(THREADS) attention_grad_sinks(Rows tokens, u32 heads, const T* sinks, const Query* notes, float* dsinks) {
    const u32 token = blockIdx.x * THREADS + threadIdx.x, head = blockIdx.y;
    if (token >= tokens.room) return;
    float share = 0;
    if (token < tokens.live()) {
        const Query query = notes[u64(head) * tokens.room + token];
        share = -power_of_2(widen(sinks[head]) * LOG2_E - query.lse) * query.mean;
    }
    dsinks[u64(token) * heads + head] = share;
}

// The first token after the keys from `first` to `last` from which on none sees any of them.
INLINE u32 end_of_queries(const Attention& op, u32 first, u32 last, u32 live) {
    u32 low = last + 1;
    for (u32 high = live; low < high;) {
        const u32 middle = (low + high) / 2;
        if (op.earliest_key(middle) <= last && !op.skips(middle, first, last + 1 - first)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// A block takes all the query heads of its group in turn. A warp makes CHANNELS channels of both gradients, which is
// what registers hold. Queries beyond the run arrive as zeros, and add nothing.
KERNEL(THREADS)
ENTRY(attention_grad_keys)(const __grid_constant__ Attention op, Heads dy, const Query* notes, Heads dk, Heads dv,
                           Rotation rotation) {
    const u32 kv_head = blockIdx.x % op.kv_heads, first = blockIdx.x / op.kv_heads * ROWS,
              channel = (blockIdx.y * SLICES + slice()) * CHANNELS;
    const u32 live = op.tokens.live(), warp_row = 16 * row_group(), warp_key = first + warp_row,
              team_key = first + team_row<16>(warp_row), group = op.heads / op.kv_heads;
    Sums<1, CHANNELS / 8> key_sums = {}, value_sums = {};

    if (first < live) {
        op.fetch<THREADS>(held(0), op.k, first, live, kv_head);
        op.fetch<THREADS>(held(1), op.v, first, live, kv_head);
        const u32 end = end_of_queries(op, first, min(first + ROWS, live) - 1, live),
                  turns = (end - first + STEP - 1) / STEP * group;
        // Where the next fetch is from, and the first token of the last one.
        u32 head = kv_head * group, next = first, fetched = first;
        const auto fetch = [&](u32 turn) {
            op.fetch<THREADS>(streamed(0, turn), op.q, next, end, head);
            op.fetch<THREADS>(streamed(1, turn), dy, next, end, head);
            if (threadIdx.x < STEP) {
                const Query* note = notes + u64(head) * op.tokens.room + next + threadIdx.x;
                copy_async(streamed_queries(turn) + threadIdx.x, note, next + threadIdx.x < end ? sizeof(Query) : 0);
            }
            commit_copies();
            fetched = next, next += STEP;
            if (next >= end) next = first, head++;
        };
        ROLLED for (u32 turn = BUFFERS == 1; turn <= turns; turn++) {
            if (BUFFERS == 1) {
                __syncthreads();
                fetch(turn - 1);
            }
            const u32 token = fetched;
            if (turn > 0) {
                await_tiles();
            }
            if (BUFFERS > 1 && turn < turns) fetch(turn);
            if (turn == 0 || team_key >= live || token + STEP <= team_key) continue;
            const Query* queries = streamed_queries(turn - 1);
            if (op.gaps ? op.skips(token, team_key, TEAM_ROWS) : queries[0].first_key >= team_key + TEAM_ROWS) continue;
            Softmax softmax(op, warp_row, turn - 1, [&](int strip, int place) {
                return Pair{queries[Scores::col(place)], token + Scores::col(place), warp_key + Scores::row(strip)};
            });
            begin_mix(value_sums, softmax.weights, streamed(1, turn - 1), channel);
            begin_mix(key_sums, softmax.gradients, streamed(0, turn - 1), channel);
            await_products(value_sums, key_sums);
        }
    }
    key_sums.each([&](int strip, int place) { key_sums(strip, place) *= op.scale; });
    op.store(key_sums, staging_for_results<16>(held(0).at(warp_row, 0)), dk, warp_key, kv_head, channel, rotation);
    op.store(value_sums, staging_for_results<16>(held(1).at(warp_row, 0)), dv, warp_key, kv_head, channel);
}
