// What attention and its gradient share. Heads are padded with zeros to WIDTH channels as they are fetched.
//
// Tiles are cut from the flat run of tokens, whatever the records. A token's earliest key never falls from one token to
// the next, so a tile of queries sees one run of keys, a tile of keys is seen by one run of queries, and
// nothing outside those runs is fetched. Nor are the keys that a tile has passed, between a shared prompt and its own.

// A matrix with a row for each token.
struct Heads {
    T* data;
    u32 pitch;
};

// The rotary embedding that a gradient is taken back through. With no pairs, there is none.
struct Rotation {
    // For each position, the cosines and then the sines.
    const float* angles;
    u32 pairs, longest;
};

struct Attention {
    Heads q, k, v;
    const u32* positions;
    // Null unless prompts are shared.
    const Gap* gaps;
    Scalars* scalars;
    Rows tokens;
    Dropout dropout;
    u32 heads, kv_heads, head_size, window;
    float scale;
    Cap cap;

    // Even a bad position gives a row that exists.
    INLINE u32 record_start(u32 token) const { return token - min(positions[token], token); }
    INLINE u32 first_key(u32 token) const {
        const u32 key = token - min(min(positions[token], window - 1), token);
        return gaps && key < gaps[token].end ? key - min(gaps[token].size(), key) : key;
    }

    // No later token sees an earlier key. The window of a later response starts in the prompt again.
    INLINE u32 earliest_key(u32 token) const {
        if (!gaps) return first_key(token);
        const u32 unshared = token - min(gaps[token].size(), token), start = unshared - min(positions[token], unshared);
        const u32 last = max(min(unshared, gaps[token].first), start);
        return last - min(last - start, window - 1);
    }

    // The keys that no token from this one on sees, after those of a shared prompt: its gap, and what has left its window.
    INLINE Gap passed(u32 token) const { return {gaps[token].first, max(gaps[token].end, token - min(window - 1, token))}; }
    INLINE bool skips(u32 token, u32 key, u32 count) const { return gaps && passed(token).hides(key, count); }

    // `key`, or a later one if this token skips whole runs of `count` keys from it on.
    INLINE u32 unskipped(u32 token, u32 key, u32 count) const {
        return skips(token, key, count) ? key + (passed(token).end - key) / count * count : key;
    }

    // Positions count up from 0 in each record, and from the prompt's end in each later response.
    INLINE void check_positions(u32 first, u32 end) const {
        for (u32 token = first + threadIdx.x; token < end; token += blockDim.x) {
            const u32 position = positions[token], skipped = gaps ? gaps[token].size() : 0;
            const bool follows = position == 0 || (token > 0 && position == positions[token - 1] + 1);
            if (u64(position) + skipped > token || !(follows || (skipped > 0 && gaps[token].end == token)))
                scalars->refuse_index();
        }
    }

    // A seed for which the channel is the key's row in the pass, rather than its position in the record.
    INLINE u32 seed(u32 token, u32 head) const {
        return dropout.seed(token, head) - record_start(token) * Dropout::CHANNEL_STRIDE;
    }

    // Scales them too.
    template <class S> INLINE void cap_scores(S& scores) const {
        scores.each([&](int strip, int place) { scores(strip, place) = cap.bend(scores(strip, place) * scale); });
    }

    INLINE T* head_of(Heads matrix, u32 token, u32 head) const {
        return matrix.data + u64(token) * matrix.pitch + head * head_size;
    }

    template <int THREADS, class Into> INLINE void fetch(Into tile, Heads matrix, u32 token, u32 end, u32 head) const {
        tile.template fetch<THREADS>(head_of(matrix, token, head), matrix.pitch, end - token, head_size);
    }

    // Stores a warp's sums as the channels of a head from `channel` on, by way of rows in `staging` that only this warp
    // uses. A rotation needs the whole head.
    template <int M, int N>
    INLINE void store(Sums<M, N>& sums, T* staging, Heads matrix, u32 token, u32 head, u32 channel,
                      Rotation rotation = {}) const {
        const Tile<16 * M, 8 * N> tile = {staging};
        const u32 live = tokens.live();
        __syncwarp();
        sums.store(tile.data, tile.PITCH);
        __syncwarp();
        by_width(head_size | rotation.pairs, [&](auto zeros) {
            constexpr int W = zeros.WIDTH, PER_ROW = 8 * N / W;
            const u32 end = (min(max(tokens.room, token) - token, 16 * M)) * PER_ROW;
            ROLLED for (u32 piece = lane(); piece < end; piece += 32) {
                const u32 row = piece / PER_ROW, col = piece % PER_ROW * W;
                if (channel + col >= head_size) continue;
                auto values = token + row < live ? zeros.load(tile.at(row, col)) : zeros;
                if (col < 2 * rotation.pairs && token + row < live) {
                    const u32 position = min(positions[token + row], rotation.longest - 1);
                    if (position != positions[token + row]) scalars->refuse_index();
                    const bool is_first = col < rotation.pairs;
                    const u32 pair = is_first ? col : col - rotation.pairs;
                    const float* angles = rotation.angles + u64(position) * 2 * rotation.pairs + pair;
                    const auto own = values, partner = zeros.load(tile.at(row, is_first ? col + rotation.pairs : pair));
                    const auto cos = zeros.load(angles), sin = zeros.load(angles + rotation.pairs);
                    values = zeros.of([&](int i) { return own[i] * cos[i] + partner[i] * (is_first ? sin[i] : -sin[i]); });
                }
                values.store(head_of(matrix, token + row, head) + channel + col);
            }
        });
    }
};

// SLICES neighbouring warps have the same rows, since one warp's registers cannot hold results of the widest heads.
constexpr int SLICE = WIDTH / SLICES;
INLINE u32 row_group() { return warp() / SLICES; }
// A team's warps skip a step only together. This is the first row of the team that has a warp's `row`.
template <int WARP_ROWS> INLINE u32 team_row(u32 row) { return row / (TEAM_WARPS * WARP_ROWS) * (TEAM_WARPS * WARP_ROWS); }
INLINE u32 slice() { return SLICES == 1 ? 0 : warp() % SLICES; }

// Where a warp may stage its results, which all warps must ask together: in the rows that it alone has read, if any.
template <int ROWS> INLINE T* staging_for_results(T* own_rows) {
    static_assert(WARPS * Tile<ROWS, SLICE>::SIZE * sizeof(T) <= SHARED_BYTES);
    constexpr bool HAS_OWN = SLICES == 1 && TEAM_WARPS == 1;
    if (!HAS_OWN) __syncthreads();
    return HAS_OWN ? own_rows : reinterpret_cast<T*>(shared_memory) + warp() * Tile<ROWS, SLICE>::SIZE;
}

// A block's head, and its tile of `ROWS` queries. The last tiles come first, since they see the most keys.
template <int ROWS> struct QueryTile {
    u32 head, kv_head, first, end;

    INLINE QueryTile(const Attention& op) {
        head = blockIdx.x % op.heads, kv_head = head / (op.heads / op.kv_heads);
        first = (gridDim.x - 1 - blockIdx.x) / op.heads * ROWS, end = min(first + ROWS, op.tokens.live());
        if (head == 0) op.check_positions(first, end);
    }

    // Rows beyond the pass stand in for its last token, and are not stored.
    INLINE u32 live(u32 token) const { return min(token, end - 1); }
};
