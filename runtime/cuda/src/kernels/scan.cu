// Mamba's selective scan. A block takes one band of channels through all the tokens, a chunk at a time.
//
// Only one multiply-add per token lies on a state's critical path, so running the tokens in order loses nothing to a
// parallel scan, and does less work. A thread has two roles. To move a chunk in or out, it has the channel of its lane
// and every `WARPS`th token. To scan, it has `OWN` states of one channel, and `SPREAD` neighbouring lanes have them all.

constexpr int OWN = 4, SPREAD = MAX_STATES / OWN, WARPS = SCAN_THREADS / 32, MOVED = TILE / WARPS;
static_assert(TILE == 32 && 2 * MAX_STATES == 32 && SCAN_THREADS == TILE * SPREAD);

struct Scan {
    Rows rows;
    u32 channels, states;
    const T *x, *dt, *b, *c;
    const u32* positions;
    const T *a_log, *d;
};

INLINE u32 moved_channel() { return blockIdx.x * TILE + lane(); }
INLINE u32 moved_token(int i) { return i * WARPS + threadIdx.x / 32; }
INLINE u32 scanned_column() { return threadIdx.x / SPREAD; }
INLINE u32 first_state() { return threadIdx.x % SPREAD * OWN; }

// Of `COUNT` lanes that are `STRIDE` apart, the `i`th gets the sum of their `values[i]`, in `COUNT - 1` shuffles.
template <int COUNT, int STRIDE> INLINE float deal_sums(Vec<COUNT> values) {
    if constexpr (COUNT == 1) {
        return values[0];
    } else {
        constexpr int HALF = COUNT / 2;
        const bool upper = lane() & HALF * STRIDE;
        return deal_sums<HALF, STRIDE>(Vec<HALF>::of([&](int i) {
            const float low = values[i], high = values[HALF + i];
            return (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, HALF * STRIDE);
        }));
    }
}

// One channel at one token. Past the last of either it is all zeros, which leave the states as they are.
struct alignas(16) Cell {
    float step, x, dy;
    // Added to the decay's exponent: 0, or at a record's start so low that nothing is left.
    float cut;
};

struct Chunk {
    Cell cells[TILE][TILE];
    // Each token's `b`, then its `c`.
    alignas(16) float mixes[TILE][2 * MAX_STATES];

    INLINE Vec<OWN> b(int token) const { return Vec<OWN>::load(&mixes[token][first_state()]); }
    INLINE Vec<OWN> c(int token) const { return Vec<OWN>::load(&mixes[token][MAX_STATES + first_state()]); }
};

// A thread's part of the next chunk, which is on its way from memory while this one is scanned.
struct Fetched {
    T x[MOVED] = {}, dt[MOVED] = {}, dy[MOVED] = {}, mix[MOVED] = {};
    u32 position = 1;

    // `gradient` may be null.
    INLINE Fetched(const Scan& op, u32 first, u32 live, const T* gradient) {
        const T* mixes = lane() < MAX_STATES ? op.b : op.c;
        UNROLL for (int i = 0; i < MOVED; i++) {
            const u32 token = first + moved_token(i), n = lane() % MAX_STATES;
            const u64 at = u64(token) * op.channels + moved_channel();
            if (token < live && n < op.states) mix[i] = mixes[u64(token) * op.states + n];
            if (token < live && moved_channel() < op.channels) {
                x[i] = op.x[at], dt[i] = op.dt[at];
                if (gradient) dy[i] = gradient[at];
            }
        }
        if (first + lane() < live) position = op.positions[first + lane()];
    }

    // Returns the slope of each step.
    INLINE Vec<MOVED> stage(Chunk& chunk, u32 tokens) const {
        const u32 restarts = __ballot_sync(WHOLE_WARP, position == 0);
        return Vec<MOVED>::of([&](int i) {
            const u32 token = moved_token(i);
            const float raw = widen(dt[i]), small = exponential(-fabsf(raw));
            const float step = token < tokens ? fmaxf(raw, 0) + log1pf(small) : 0;
            chunk.cells[token][lane()] = {step, widen(x[i]), widen(dy[i]), restarts >> token & 1 ? LOWEST : 0};
            chunk.mixes[token][lane()] = widen(mix[i]);
            return __fdividef(raw >= 0 ? 1 : small, 1 + small);
        });
    }
};

// A thread's states.
struct Own {
    const Scan& op;
    // `-exp(a_log)`, for powers of 2.
    Vec<OWN> rate;

    INLINE Own(const Scan& op) : op(op) {
        rate = Vec<OWN>::of([&](int n) { return exists(n) ? -expf(widen(op.a_log[parameter(n)])) * LOG2_E : 0; });
    }

    INLINE u32 channel() const { return blockIdx.x * TILE + scanned_column(); }
    INLINE bool exists(int n) const { return channel() < op.channels && first_state() + n < op.states; }
    INLINE u64 parameter(int n) const { return u64(channel()) * op.states + first_state() + n; }
    INLINE u64 checkpoint(u32 first, int n) const {
        return (u64(first + scanned_column()) * gridDim.x + blockIdx.x) * op.states + first_state() + n;
    }

    INLINE float decay(Cell cell, int n) const { return power_of_2(cell.step * rate[n] + cell.cut); }

    INLINE Vec<OWN> advanced(const Chunk& chunk, int token, Vec<OWN> h) const {
        const Cell cell = chunk.cells[token][scanned_column()];
        const Vec<OWN> b = chunk.b(token);
        return h.of([&](int n) { return decay(cell, n) * h[n] + cell.step * cell.x * b[n]; });
    }
};

// Calls `body(i, offset)` for each element that this thread moves, as far as the tensors have room.
template <class F> INLINE void each_moved(const Scan& op, u32 first, F body) {
    UNROLL for (int i = 0; i < MOVED; i++) {
        const u32 token = first + moved_token(i);
        if (token < op.rows.room && moved_channel() < op.channels) body(i, u64(token) * op.channels + moved_channel());
    }
}

INLINE float own_d(const Scan& op) { return moved_channel() < op.channels ? widen(op.d[moved_channel()]) : 0; }

KERNEL(SCAN_THREADS) scan(Scan op, T* __restrict__ y, float* __restrict__ checkpoints) {
    __shared__ Chunk chunk;
    // Padded, so that the tokens that a warp writes at once fall in different banks.
    __shared__ float sums[TILE][TILE + 32 / SPREAD];
    const u32 live = op.rows.live();
    const Own own(op);
    const float d = own_d(op);
    Vec<OWN> h = {};
    Fetched next(op, 0, live, nullptr);
    ROLLED for (u32 first = 0; first < op.rows.room; first += TILE) {
        if (first < live) {
            next.stage(chunk, live - first);
            __syncthreads();
            next = Fetched(op, first + TILE, live, nullptr);
            UNROLL for (int token = 0; token < TILE; token += SPREAD) {
                const auto parts = Vec<SPREAD>::of([&](int i) {
                    h = own.advanced(chunk, token + i, h);
                    const Vec<OWN> c = chunk.c(token + i);
                    float part = 0;
                    UNROLL for (int n = 0; n < OWN; n++) part += h[n] * c[n];
                    return part;
                });
                sums[token + lane() % SPREAD][scanned_column()] = deal_sums<SPREAD, 1>(parts);
            }
            __syncthreads();
        }
        each_moved(op, first, [&](int i, u64 at) {
            const u32 token = moved_token(i);
            y[at] = narrow<T>(first + token < live ? sums[token][lane()] + d * chunk.cells[token][lane()].x : 0);
        });
        const u32 row = first + scanned_column();
        UNROLL for (int n = 0; n < OWN; n++) {
            if (row < op.rows.room && first_state() + n < op.states) checkpoints[own.checkpoint(first, n)] = row < live ? h[n] : 0;
        }
    }
}

// `shares` gets each band's part of `db` and `dc`. The two sums are both null, or neither is.
KERNEL(SCAN_THREADS) scan_grad(Scan op, const T* __restrict__ dy, const float* __restrict__ checkpoints, T* __restrict__ dx,
                               T* __restrict__ ddt, float* __restrict__ shares, float* a_log_sum, float* d_sum) {
    __shared__ Chunk chunk;
    // The gradient of `step · x`, and that of the step by way of the decays.
    __shared__ float sums[TILE][2][TILE + 32 / SPREAD];
    __shared__ float dmixes[WARPS][TILE][2 * MAX_STATES];
    const u32 live = op.rows.live(), chunks = (live + TILE - 1) / TILE, warp = threadIdx.x / 32;
    ROLLED for (u32 first = chunks * TILE; first < op.rows.room; first += TILE) {
        each_moved(op, first, [&](int, u64 at) { dx[at] = ddt[at] = narrow<T>(0); });
    }
    if (live == 0) return;

    const Own own(op);
    const auto start_of = [&](u32 first) {
        return Vec<OWN>::of([&](int n) { return first && own.exists(n) ? checkpoints[own.checkpoint(first - TILE, n)] : 0; });
    };
    // Where this lane's sum belongs, when those over a warp's channels have been dealt out.
    const u32 dealt = lane() / SPREAD, mix = dealt / OWN * MAX_STATES + first_state() + dealt % OWN;
    const float d = own_d(op);
    float dd = 0;
    Vec<OWN> carried = {}, da = {}, start = start_of((chunks - 1) * TILE);
    Fetched next(op, (chunks - 1) * TILE, live, dy);
    ROLLED for (u32 left = chunks; left > 0; left--) {
        const u32 first = (left - 1) * TILE;
        const Vec<MOVED> slopes = next.stage(chunk, live - first);
        __syncthreads();
        // The states before each token, and after the last: all in registers.
        Vec<OWN> h[TILE + 1] = {start};
        UNROLL for (int token = 0; token < TILE; token++) h[token + 1] = own.advanced(chunk, token, h[token]);
        // Without a fence, the compiler may keep each token's cell and decays for the way back, and spill them.
        __syncwarp();

        Vec<SPREAD> parts;
        UNROLL for (int token = TILE - 1; token >= 0; token--) {
            // By now there are registers to spare.
            if (token == TILE / 2 && first > 0) next = Fetched(op, first - TILE, live, dy), start = start_of(first - TILE);
            const Cell cell = chunk.cells[token][scanned_column()];
            const Vec<OWN> b = chunk.b(token), c = chunk.c(token);
            Vec<2 * OWN> dmix;
            float dinput = 0, dstep = 0;
            UNROLL for (int n = 0; n < OWN; n++) {
                const float dh = carried[n] + cell.dy * c[n];
                dmix[n] = dh * (cell.step * cell.x), dmix[OWN + n] = cell.dy * h[token + 1][n];
                carried[n] = dh * own.decay(cell, n);
                const float dexponent = carried[n] * h[token][n];
                dinput += dh * b[n], dstep += dexponent * own.rate[n], da[n] += dexponent * cell.step;
            }
            dmixes[warp][token][mix] = deal_sums<2 * OWN, SPREAD>(dmix);
            parts[token % 2 * 2] = dinput, parts[token % 2 * 2 + 1] = dstep;
            if (token % 2 == 0) sums[token + lane() % SPREAD / 2][lane() % 2][scanned_column()] = deal_sums<SPREAD, 1>(parts);
        }
        __syncthreads();

        each_moved(op, first, [&](int i, u64 at) {
            const u32 token = moved_token(i);
            const Cell cell = chunk.cells[token][lane()];
            const float dinput = sums[token][0][lane()], dstep = sums[token][1][lane()] * LN_2 + dinput * cell.x;
            dx[at] = narrow<T>(first + token < live ? dinput * cell.step + cell.dy * d : 0);
            ddt[at] = narrow<T>(first + token < live ? dstep * slopes[i] : 0);
            dd += cell.dy * cell.x;
        });
        UNROLL for (int i = 0; i < MOVED; i++) {
            const u32 token = moved_token(i);
            float share = 0;
            UNROLL for (int from = 0; from < WARPS; from++) share += dmixes[from][token][lane()];
            if (first + token < live) shares[(u64(first + token) * gridDim.x + blockIdx.x) * 32 + lane()] = share;
        }
    }

    if (!a_log_sum) return;
    UNROLL for (int n = 0; n < OWN; n++) {
        if (own.exists(n)) a_log_sum[own.parameter(n)] += da[n] * (own.rate[n] * LN_2);
    }
    __syncthreads();
    dmixes[warp][0][lane()] = dd;
    __syncthreads();
    if (warp > 0 || moved_channel() >= op.channels) return;
    UNROLL for (int from = 1; from < WARPS; from++) dd += dmixes[from][0][lane()];
    d_sum[moved_channel()] += dd;
}

// A warp adds up the shares of one token.
KERNEL(SCAN_THREADS) scan_totals(Rows rows, u32 bands, u32 states, const float* __restrict__ shares, T* __restrict__ db, T* __restrict__ dc) {
    const u32 token = blockIdx.x * WARPS + threadIdx.x / 32, n = lane() % MAX_STATES;
    if (token >= rows.room || n >= states) return;
    float total = 0;
    if (token < rows.live()) {
#pragma unroll 8
        for (u32 band = 0; band < bands; band++) total += shares[(u64(token) * bands + band) * 32 + lane()];
    }
    (lane() < MAX_STATES ? db : dc)[u64(token) * states + n] = narrow<T>(total);
}
