// Flash attention. A warp keeps the output of 16 · STRIPS queries in registers, with each one's largest score and sum
// so far. Values arrive while the scores are made, and the next keys while the values are mixed.

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * STRIPS, ROWS = WARPS / SLICES * WARP_ROWS;
using Queries = HeadTile<ROWS>;
using Keys = HeadTile<STEP>;
using Scores = Sums<STRIPS, STEP / 8>;
static_assert((Queries::SIZE + 2 * Keys::SIZE) * sizeof(T) <= SHARED_BYTES);

struct Softmax {
    Sums<STRIPS, SLICE / 8> mixed = {};
    // In units of ln 2. A thread's sums cover only its own columns until the end.
    float largest[2 * STRIPS], sum[2 * STRIPS] = {};

    INLINE Softmax() {
        UNROLL for (float& each : largest)
            each = LOWEST;
    }

    // Turns scores into weights relative to the new maxima, and brings what came before to the same terms.
    INLINE void absorb(Scores& scores) {
        UNROLL for (int strip = 0; strip < 2 * STRIPS; strip++) {
            float top = largest[strip];
            UNROLL for (int place = 0; place < STEP / 4; place++)
                top = max(top, scores(strip, place));
            top = reduce_lanes<4>(top, Larger());
            const float shrink = power_of_2(largest[strip] - top);
            largest[strip] = top, sum[strip] *= shrink;
            UNROLL for (int place = 0; place < SLICE / 4; place++)
                mixed(strip, place) *= shrink;
            UNROLL for (int place = 0; place < STEP / 4; place++) {
                scores(strip, place) = power_of_2(scores(strip, place) - top);
                sum[strip] += scores(strip, place);
            }
        }
    }
};

// `sinks` is null if the heads have none.
KERNEL(THREADS, 1) ENTRY(attention)(const __grid_constant__ Attention op, const T* sinks, Heads out, float* lse) {
    const Queries queries = {reinterpret_cast<T*>(shared_memory)};
    const Keys keys = {queries.data + Queries::SIZE}, values = {keys.data + Keys::SIZE};
    const QueryTile<ROWS> tile(op);
    const u32 warp_row = row_group() * WARP_ROWS, warp_token = tile.first + warp_row, channel = slice() * SLICE;
    Softmax softmax;

    if (tile.first < tile.end) {
        // Some query of the team sees the keys from `earliest` on, and none of the warp's has left behind those from
        // `common` on.
        const u32 team_token = tile.first + team_row<WARP_ROWS>(warp_row), earliest = op.earliest_key(tile.live(team_token)),
                  common = op.first_key(tile.live(warp_token + WARP_ROWS - 1));
        u32 key = op.earliest_key(tile.first);
        op.fetch<THREADS>(queries, op.q, tile.first, tile.end, tile.head);
        op.fetch<THREADS>(keys, op.k, key, tile.end, tile.kv_head);
        commit_copies();
        ROLLED for (u32 next; key < tile.end; key = next) {
            await_tiles();
            op.fetch<THREADS>(values, op.v, key, tile.end, tile.kv_head);
            commit_copies();

            const bool seen = team_token < tile.end && key < team_token + TEAM_WARPS * WARP_ROWS && key + STEP > earliest &&
                              !op.skips(team_token, key, STEP);
            Scores scores = {};
            if (seen) begin_scores(scores, queries, warp_row, keys), await_products(scores);

            await_tiles();
            next = op.unskipped(tile.first, key + STEP, STEP);
            if (next < tile.end) op.fetch<THREADS>(keys, op.k, next, tile.end, tile.kv_head);
            commit_copies();
            if (!seen) continue;

            float factor = op.scale * LOG2_E;
            if (op.cap.limit > 0) {
                op.cap_scores(scores);
                factor = LOG2_E;
            }
            scores.each([&](int strip, int place) { scores(strip, place) *= factor; });
            if (op.gaps || key < common || key + STEP - 1 > warp_token) {
                UNROLL for (int strip = 0; strip < 2 * STRIPS; strip++) {
                    const u32 token = tile.live(warp_token + scores.row(strip)), first = op.first_key(token);
                    const Gap gap = op.gaps ? op.gaps[token] : Gap{};
                    UNROLL for (int place = 0; place < STEP / 4; place++) {
                        if (key + scores.col(place) - first > token - first || gap.hides(key + scores.col(place)))
                            scores(strip, place) = __uint_as_float(0xff800000);
                    }
                }
            }
            softmax.absorb(scores);
            if (op.dropout.keys) {
                UNROLL for (int strip = 0; strip < 2 * STRIPS; strip++) {
                    const u32 seed = op.seed(tile.live(warp_token + scores.row(strip)), tile.head);
                    const u32 kept = scores.kept(op.dropout, seed, key);
                    UNROLL for (int place = 0; place < STEP / 4; place++)
                        scores(strip, place) = kept >> place & 1 ? scores(strip, place) : 0;
                }
            }
            begin_mix(softmax.mixed, scores, values, channel);
            await_products(softmax.mixed);
        }
    }

    UNROLL for (int strip = 0; strip < 2 * STRIPS; strip++) {
        const u32 token = warp_token + Scores::row(strip);
        float sum = reduce_lanes<4>(softmax.sum[strip], Plus()), shrink = 1;
        if (sinks) {
            const float sink = widen(sinks[tile.head]) * LOG2_E, top = max(softmax.largest[strip], sink);
            shrink = power_of_2(softmax.largest[strip] - top);
            softmax.largest[strip] = top, sum = sum * shrink + power_of_2(sink - top);
        }
        const float factor = __fdividef(op.dropout.scale * shrink, sum);
        UNROLL for (int place = 0; place < SLICE / 4; place++)
            softmax.mixed(strip, place) *= factor;
        if (channel == 0 && lane() % 4 == 0 && token < op.tokens.room) {
            lse[u64(token) * op.heads + tile.head] =
                token < tile.end ? (softmax.largest[strip] + log2f(sum)) * LN_2 : 0;
        }
    }
    T* staging = staging_for_results<WARP_ROWS>(queries.at(warp_row, 0));
    op.store(softmax.mixed, staging, out, warp_token, tile.head, channel);
}
