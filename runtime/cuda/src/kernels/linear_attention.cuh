// What linear attention's kernels share. `ops/linear_attention.rs` of the CPU back end derives the chunked form.
//
// Every matrix is made of squares of `CHUNK`. A state's columns are each by themselves, so it is taken a slice of
// `CHUNK` columns at a time. Factors are rounded to `T` for the tensor cores; states and all sums stay f32.

static_assert(CHUNK == 32 && MAX_SIZE == 4 * CHUNK && THREADS == 4 * 32);

using Square = Tile<CHUNK, CHUNK>;
// A chunk's queries or keys, and a slice of a state.
using Wide = Tile<CHUNK, MAX_SIZE>;
using Tall = Tile<MAX_SIZE, CHUNK>;

// A warp's quarter of a square.
struct Quarter : Sums<1, 2> {
    static INLINE u32 top() { return warp() / 2 * 16; }
    static INLINE u32 left() { return warp() % 2 * 16; }

    // Calls `body(element, row, column, strip, place)`, with the row and column in the whole square.
    template <class F> INLINE void visit(F body) {
        const u32 first_row = top(), first_col = left();
        each([&](int strip, int place) {
            body((*this)(strip, place), first_row + row(strip), first_col + col(place), strip, place);
        });
    }

    template <Lie LEFT, Lie RIGHT, class Left, class Right> INLINE Quarter& add(Left a, Right b, u32 depth = CHUNK) {
        const u32 first_row = top(), first_col = left();
        ROLLED for (u32 at = 0; at < depth; at += CHUNK) {
            multiply<CHUNK, LEFT, RIGHT>(*this, LEFT == ALONG ? a.from(first_row, at) : a.from(at, first_row),
                                         RIGHT == ALONG ? b.from(first_col, at) : b.from(at, first_col));
        }
        return *this;
    }

    // Writes `value(element, row, column)` to a square.
    template <class F> INLINE void put(Square to, F value) {
        visit([&](float x, u32 i, u32 j, int, int) { *to.at(i, j) = narrow<T>(value(x, i, j)); });
    }
};

// The square of a wide or a tall matrix that has the warp's channels of the keys.
using Band = Sums<2, 4>;

struct Shared {
    T queries[Wide::SIZE], keys[Wide::SIZE], state[Tall::SIZE];
    // `P`, the inverse of `I + L`, and four for what is under way.
    T attention[Square::SIZE], inverse[Square::SIZE], work[4][Square::SIZE];
    // `D` and `L`, with a column more so that a column's elements are in different banks.
    float decays[CHUNK][CHUNK + 1], overlap[CHUNK][CHUNK + 1];
    float decay[CHUNK], from_start[CHUNK], beta[CHUNK];
    // For three sums over each row, each warp's share.
    float shares[3][4][CHUNK];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }
INLINE Square work(int number) { return {shared().work[number]}; }

struct LinearAttention {
    Rows rows;
    u32 key_heads, value_heads, key_size, value_size, delta_rule;
    float query_scale, key_scale;
    const T *q, *k, *v, *log_decay, *beta;
    const u32* positions;

    INLINE u32 bands() const { return (key_size + CHUNK - 1) / CHUNK; }
    // The channels in which keys read the state or meet other keys. With none, `L` is zero and the errors are `V`.
    INLINE u32 recalled() const { return delta_rule ? key_size : 0; }
    INLINE u32 key_head(u32 head) const { return head / (value_heads / key_heads); }
    INLINE u32 len(u32 first) const { return min(max(rows.live(), first) - first, CHUNK); }
    INLINE u64 value_at(u32 token, u32 head, u32 col) const { return (u64(token) * value_heads + head) * value_size + col; }

    // Of a state's element in the checkpoint of the chunk that starts at `first`.
    INLINE u64 checkpoint_at(u32 first, u32 head, u32 row, u32 col) const {
        return ((u64(first + row % CHUNK) * value_heads + head) * bands() + row / CHUNK) * value_size + col;
    }

    // Loads a chunk's queries and keys, and gives `Q Kᵀ` and `K Kᵀ`, scaled.
    INLINE void score(u32 first, u32 key_head, Quarter& of_queries, Quarter& of_keys) const {
        const Wide queries{shared().queries}, keys{shared().keys};
        const u64 start = (u64(first) * key_heads + key_head) * key_size;
        __syncthreads();
        queries.fetch<THREADS>(q + start, key_heads * key_size, len(first), key_size);
        keys.fetch<THREADS>(k + start, key_heads * key_size, len(first), key_size);
        commit_copies();
        await_copies();
        __syncthreads();
        of_queries = of_keys = {};
        of_queries.add<ALONG, ALONG>(queries, keys, key_size).visit([&](float& x, auto...) { x *= query_scale * key_scale; });
        of_keys.add<ALONG, ALONG>(keys, keys, recalled()).visit([&](float& x, auto...) { x *= key_scale * key_scale; });
    }

    // Fills in all that a head makes of a chunk before it meets the state. Tokens past the last change nothing.
    INLINE void prepare(u32 first, u32 head, Quarter& of_queries, Quarter& of_keys) const {
        Shared& s = shared();
        const u32 own = threadIdx.x;
        __syncthreads();
        if (own < CHUNK) {
            const bool live = own < len(first);
            const u64 at = u64(first + own) * value_heads + head;
            s.decay[own] = !live ? 1 : positions[first + own] == 0 ? 0 : expf(widen(log_decay[at]));
            s.beta[own] = live ? widen(beta[at]) : 0;
        }
        __syncthreads();
        if (own <= CHUNK) {
            // A thread for each column of `D`, and one for `e`.
            float product = 1;
            ROLLED for (u32 i = 0; i < CHUNK; i++) {
                product *= own == CHUNK || i > own ? s.decay[i] : 1;
                if (own == CHUNK) s.from_start[i] = product;
                else s.decays[i][own] = i < own ? 0 : product;
            }
        }
        __syncthreads();
        of_queries.put({s.attention}, [&](float x, u32 i, u32 j) { return j <= i ? s.decays[i][j] * x : 0; });
        of_keys.visit([&](float x, u32 i, u32 j, int, int) { s.overlap[i][j] = j < i ? s.beta[i] * s.decays[i][j] * x : 0; });
        __syncthreads();
        if (own < CHUNK) {
            float column[CHUNK];
            UNROLL for (int i = 0; i < CHUNK; i++) {
                column[i] = i == own;
                if (delta_rule) {
                    UNROLL for (int j = 0; j < i; j++)
                        column[i] -= s.overlap[i][j] * column[j];
                }
                *Square{s.inverse}.at(i, own) = narrow<T>(column[i]);
            }
        }
        __syncthreads();
    }

    // Fills a square with a slice of a tensor that is shaped like the values.
    INLINE void load_slice(Square to, const T* from, u32 first, u32 head, u32 slice) const {
        to.fetch<THREADS>(from + value_at(first, head, slice), value_heads * value_size, len(first), value_size - slice);
        commit_copies();
        await_copies();
    }

    // Writes a slice of such a tensor, with zeros past the last token.
    INLINE void store_slice(Quarter& from, T* to, u32 first, u32 head, u32 slice) const {
        const u32 live = len(first);
        from.visit([&](float x, u32 i, u32 j, int, int) {
            if (first + i < rows.room && slice + j < value_size)
                to[value_at(first + i, head, slice + j)] = narrow<T>(i < live ? x : 0);
        });
    }

    // With the state's slice in its tile, gives `V - e · K S`, and leaves `U` in `work(1)`. It uses `work(0)`.
    INLINE void solve(u32 first, u32 head, u32 slice, Quarter& errors, Quarter& changes) const {
        Shared& s = shared();
        const u32 live = len(first);
        errors = changes = {};
        errors.add<ALONG, ACROSS>(Wide{s.keys}, Tall{s.state}, recalled()).visit([&](float& x, u32 i, u32 j, int, int) {
            const bool has_value = i < live && slice + j < value_size;
            x = (has_value ? widen(v[value_at(first + i, head, slice + j)]) : 0) - s.from_start[i] * key_scale * x;
        });
        errors.put(work(0), [&](float x, u32 i, u32) { return s.beta[i] * x; });
        __syncthreads();
        changes.add<ALONG, ACROSS>(Square{s.inverse}, work(0)).put(work(1), [](float x, u32, u32) { return x; });
        __syncthreads();
    }

    // With the slice of the state's gradient in its tile and `dY` in `work(2)`, gives the gradient of `beta · errors`.
    // It uses `work(0)`.
    INLINE Quarter solve_grad() const {
        Shared& s = shared();
        Quarter dchanges{}, dscaled{};
        dchanges.add<ALONG, ACROSS>(Wide{s.keys}, Tall{s.state}, key_size);
        dchanges.visit([&](float& x, u32 i, auto...) { x *= s.decays[CHUNK - 1][i] * key_scale; });
        dchanges.add<ACROSS, ACROSS>(Square{s.attention}, work(2)).put(work(0), [](float x, u32, u32) { return x; });
        __syncthreads();
        return dscaled.add<ACROSS, ACROSS>(Square{s.inverse}, work(0));
    }
};

// A slice of a state or of its gradient, in the registers of the block that takes it through the chunks.
struct State : Band {
    // Calls `body(element, row, column)`, with the row in the whole state.
    template <class F> INLINE void visit(F body) {
        const u32 first_row = CHUNK * warp();
        each([&](int strip, int place) { body((*this)(strip, place), first_row + row(strip), col(place)); });
    }

    INLINE void share() { store(Tall{shared().state}.at(CHUNK * warp(), 0), Tall::PITCH); }

    INLINE void decay() {
        const float factor = shared().from_start[CHUNK - 1];
        visit([&](float& x, u32, u32) { x *= factor; });
    }

    // Adds the transpose of the queries or the keys, times a square.
    INLINE void add(const LinearAttention& op, T* wide, Square right) {
        if (warp() < op.bands()) multiply<CHUNK, ACROSS, ACROSS>(*this, Wide{wide}.from(0, CHUNK * warp()), right);
    }

    // Writes the checkpoint of the chunk that starts at `first`, which has zeros unless it is whole.
    INLINE void save(const LinearAttention& op, float* checkpoints, u32 first, u32 head, u32 slice) {
        const bool whole = op.len(first) == CHUNK;
        visit([&](float x, u32 i, u32 j) {
            if (i / CHUNK < op.bands() && first + i % CHUNK < op.rows.room && slice + j < op.value_size)
                checkpoints[op.checkpoint_at(first, head, i, slice + j)] = whole && i < op.key_size ? x : 0;
        });
    }
};
