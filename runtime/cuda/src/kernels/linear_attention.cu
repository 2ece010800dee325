// Linear attention. A block takes one slice of one head's state through the chunks.

// One of `checkpoints` and `cache` is null.
INLINE void forward(const LinearAttention& op, T* y, float* checkpoints, float* cache) {
    Shared& s = shared();
    const u32 head = blockIdx.x, slice = blockIdx.y * CHUNK;
    State state{};
    const auto with_cache = [&](auto body) {
        state.visit([&](float& x, u32 i, u32 j) {
            if (i < op.key_size && slice + j < op.value_size) body(x, cache[op.value_at(i, head, slice + j)]);
        });
    };
    const bool caches = cache && op.rows.live() > 0;
    if (caches && op.positions[0] != 0) with_cache([](float& x, float kept) { x = kept; });

    ROLLED for (u32 first = 0; first < op.rows.room; first += CHUNK) {
        Quarter read{};
        if (op.len(first) > 0) {
            Quarter of_queries, of_keys, errors, changes;
            op.score(first, op.key_head(head), of_queries, of_keys);
            state.share();
            op.prepare(first, head, of_queries, of_keys);
            op.solve(first, head, slice, errors, changes);
            read.add<ALONG, ACROSS>(Wide{s.queries}, Tall{s.state}, op.key_size);
            read.visit([&](float& x, u32 i, auto...) { x *= s.from_start[i] * op.query_scale; });
            read.add<ALONG, ACROSS>(Square{s.attention}, work(1));
            changes.put(work(0), [&](float x, u32 i, u32) { return s.decays[CHUNK - 1][i] * op.key_scale * x; });
            __syncthreads();
            state.decay();
            state.add(op, s.keys, work(0));
        }
        op.store_slice(read, y, first, head, slice);
        if (checkpoints) state.save(op, checkpoints, first, head, slice);
    }
    if (caches) with_cache([](float x, float& kept) { kept = x; });
}

KERNEL(THREADS, 1) linear_attention(const __grid_constant__ LinearAttention op, T* y, float* checkpoints) {
    forward(op, y, checkpoints, nullptr);
}

// Each slot has its own blocks, which see only its tokens. The first slot's also clear the rows beyond the pass.
KERNEL(THREADS, 1) cached_linear_attention(LinearAttention op, const u32* slots, T* y, float* cache, Scalars* scalars) {
    Quarter zeros{};
    ROLLED for (u32 first = op.rows.live(); blockIdx.z == 0 && first < op.rows.room; first += CHUNK)
        op.store_slice(zeros, y, first, blockIdx.x, blockIdx.y * CHUNK);
    const SlotTokens run(slots, op.rows.live(), blockIdx.z, gridDim.z, scalars);
    const u64 keys = u64(run.first) * op.key_heads * op.key_size, values = op.value_at(run.first, 0, 0),
              heads = u64(run.first) * op.value_heads;
    op.rows = {nullptr, 0, run.end - run.first, 1};
    op.q += keys, op.k += keys, op.v += values, op.log_decay += heads, op.beta += heads, op.positions += run.first;
    forward(op, y + values, nullptr, cache + op.value_at(blockIdx.z * op.key_size, 0, 0));
}

// The gradient of each checkpoint that a later chunk reads, which is all that must be made in order.
KERNEL(THREADS, 1) linear_attention_states_grad(LinearAttention op, const T* dy, float* dstates) {
    Shared& s = shared();
    const u32 head = blockIdx.x, slice = blockIdx.y * CHUNK;
    State dstate{};
    ROLLED for (u32 first = (max(op.rows.live(), 1u) - 1) / CHUNK * CHUNK; first > 0; first -= CHUNK) {
        Quarter of_queries, of_keys;
        op.score(first, op.key_head(head), of_queries, of_keys);
        dstate.share();
        op.load_slice(work(2), dy, first, head, slice);
        op.prepare(first, head, of_queries, of_keys);
        Quarter dscaled = op.solve_grad();
        dscaled.put(work(1), [&](float x, u32 i, u32) { return -s.from_start[i] * s.beta[i] * op.key_scale * x; });
        dscaled.put(work(3), [&](float, u32 i, u32 j) { return s.from_start[i] * op.query_scale * widen(*work(2).at(i, j)); });
        __syncthreads();
        dstate.decay();
        dstate.add(op, s.queries, work(3));
        if (op.delta_rule) dstate.add(op, s.keys, work(1));
        dstate.save(op, dstates, first - CHUNK, head, slice);
    }
}

struct Gradients {
    const T* dy;
    const float *checkpoints, *dstates;
    T *dq, *dk, *dv, *dlog_decay, *dbeta;
};

// Which of `Shared::shares`.
enum Share { OF_START, OF_END, OF_BETA };

// Adds a quad's part of the sum over a row to the warp's share.
INLINE void add_share(Share share, u32 row, float part) {
    part = reduce_lanes<4>(part, Plus());
    const u32 own = warp();
    if (lane() % 4 == 0) shared().shares[share][own][row] += part;
}

// Adds `factor(row)` times a product to the warp's band of `dQ` or `dK`. `dotted` is those queries or keys, if the
// rows' dot products with what is added go to a share.
template <Lie LEFT, Lie RIGHT, class Right, class F>
INLINE void add_band(const LinearAttention& op, Band& sum, Square left, Right right, F factor, T* dotted = nullptr, Share share = OF_START) {
    const u32 first = CHUNK * warp();
    if (first >= op.key_size) return;
    Band product{};
    multiply<CHUNK, LEFT, RIGHT>(product, left, RIGHT == ALONG ? right.from(first, 0) : right.from(0, first));
    UNROLL for (int strip = 0; strip < 4; strip++) {
        const u32 row = Band::row(strip);
        const float scale = factor(row);
        float dot = 0;
        UNROLL for (int place = 0; place < 8; place++) {
            sum(strip, place) += scale * product(strip, place);
            if (dotted) dot += product(strip, place) * widen(*Wide{dotted}.at(row, first + Band::col(place)));
        }
        if (dotted) add_share(share, row, scale * dot);
    }
}

// Fills the state's tile from the checkpoint of the chunk at `first`, or with zeros if `from` is null.
INLINE void load_state(const LinearAttention& op, const float* from, u32 first, u32 head, u32 slice) {
    __syncthreads();
    ROLLED for (u32 i = threadIdx.x / CHUNK; i < op.bands() * CHUNK; i += THREADS / CHUNK) {
        const bool exists = from && i < op.key_size && slice + lane() < op.value_size;
        *Tall{shared().state}.at(i, lane()) = narrow<T>(exists ? from[op.checkpoint_at(first, head, i, slice + lane())] : 0);
    }
    __syncthreads();
}

// All the other gradients. A block takes one chunk of one key head, and sums over its value heads and their slices.
KERNEL(THREADS) linear_attention_grad(LinearAttention op, Gradients g) {
    Shared& s = shared();
    const u32 first = blockIdx.x * CHUNK, key_head = blockIdx.y, group = op.value_heads / op.key_heads;
    const u32 own = threadIdx.x, live = op.len(first);
    const float* states = first > 0 && live > 0 ? g.checkpoints : nullptr;
    const float* dstates = first + CHUNK < op.rows.live() ? g.dstates : nullptr;
    Band dq{}, dk{};
    Quarter of_queries, of_keys;
    op.score(first, key_head, of_queries, of_keys);

    ROLLED for (u32 head = key_head * group; head < (key_head + 1) * group; head++) {
        op.prepare(first, head, of_queries, of_keys);
        UNROLL for (int share = 0; share < 3; share++)
            s.shares[share][own / CHUNK][own % CHUNK] = 0;
        // The second is the negative of the gradient of `L`.
        Quarter dattention{}, doverlap{};
        float of_whole = 0;
        ROLLED for (u32 slice = 0; slice < op.value_size; slice += CHUNK) {
            if (states && dstates && slice + lane() < op.value_size) {
                ROLLED for (u32 i = own / CHUNK; i < op.key_size; i += THREADS / CHUNK) {
                    of_whole += states[op.checkpoint_at(first - CHUNK, head, i, slice + lane())] *
                                dstates[op.checkpoint_at(first, head, i, slice + lane())];
                }
            }
            Quarter errors, changes;
            load_state(op, states, first - CHUNK, head, slice);
            op.load_slice(work(2), g.dy, first, head, slice);
            op.solve(first, head, slice, errors, changes);

            load_state(op, dstates, first, head, slice);
            Quarter dscaled = op.solve_grad();
            dscaled.put(work(3), [](float x, u32, u32) { return x; });
            float dots[2] = {};
            dscaled.visit([&](float& x, u32 i, u32, int strip, int place) {
                dots[strip] += x * errors(strip, place);
                x *= s.beta[i];
            });
            UNROLL for (int strip = 0; strip < 2; strip++)
                add_share(OF_BETA, Quarter::top() + Quarter::row(strip), dots[strip]);
            op.store_slice(dscaled, g.dv, first, head, slice);
            const Tall state{s.state};
            const auto to_end = [&](u32 i) { return s.decays[CHUNK - 1][i] * op.key_scale; };
            add_band<ALONG, ALONG>(op, dk, work(1), state, to_end, s.keys, OF_END);

            load_state(op, states, first - CHUNK, head, slice);
            const auto reads = [&](u32 i) { return s.from_start[i] * op.query_scale; };
            const auto recalls = [&](u32 i) { return -s.from_start[i] * s.beta[i] * op.key_scale; };
            add_band<ALONG, ALONG>(op, dq, work(2), state, reads, s.queries);
            dattention.add<ALONG, ALONG>(work(2), work(1));
            if (op.delta_rule) {
                add_band<ALONG, ALONG>(op, dk, work(3), state, recalls, s.keys);
                doverlap.add<ALONG, ALONG>(work(3), work(1));
            }
        }

        // `L` gives way to the gradients of the logarithms of `D`.
        float dots[2] = {};
        dattention.visit([&](float x, u32 i, u32 j, int strip, int place) {
            const float decay = s.decays[i][j], dlower = j < i ? -doverlap(strip, place) * decay : 0;
            const float dscore = j <= i ? x * decay : 0;
            dots[strip] += dlower * of_keys(strip, place);
            s.overlap[i][j] = dscore * of_queries(strip, place) + dlower * s.beta[i] * of_keys(strip, place);
            dattention(strip, place) = dscore;
            doverlap(strip, place) = dlower * s.beta[i];
        });
        UNROLL for (int strip = 0; strip < 2; strip++)
            add_share(OF_BETA, Quarter::top() + Quarter::row(strip), dots[strip]);
        of_whole = reduce_block(of_whole, Plus());
        dattention.put(work(0), [](float x, u32, u32) { return x; });
        doverlap.put(work(1), [](float x, u32, u32) { return x; });
        const auto total = [&](Share share, u32 i) {
            return s.shares[share][0][i] + s.shares[share][1][i] + s.shares[share][2][i] + s.shares[share][3][i];
        };
        // A token's decay is in every `D[i][j]` with `j` before it and `i` not: a sum along each row, then down.
        if (own < CHUNK) {
            float before = total(OF_START, own);
            ROLLED for (u32 j = 0; j <= own; j++) {
                const float term = s.overlap[own][j];
                s.overlap[own][j] = before;
                before += term;
            }
        }
        __syncthreads();
        if (own < CHUNK && first + own < op.rows.room) {
            float sum = s.from_start[CHUNK - 1] * of_whole;
            ROLLED for (u32 i = 0; i < CHUNK; i++)
                sum += i < own ? total(OF_END, i) : s.overlap[i][own];
            const u64 at = u64(first + own) * op.value_heads + head;
            g.dlog_decay[at] = narrow<T>(own < live ? sum : 0);
            g.dbeta[at] = narrow<T>(own < live ? total(OF_BETA, own) : 0);
        }
        const Wide queries{s.queries}, keys{s.keys};
        const auto of_both = [&](u32) { return op.query_scale * op.key_scale; };
        const auto of_two_keys = [&](u32) { return op.key_scale * op.key_scale; };
        add_band<ALONG, ACROSS>(op, dq, work(0), keys, of_both);
        add_band<ACROSS, ACROSS>(op, dk, work(0), queries, of_both);
        if (op.delta_rule) {
            add_band<ALONG, ACROSS>(op, dk, work(1), keys, of_two_keys);
            add_band<ACROSS, ACROSS>(op, dk, work(1), keys, of_two_keys);
        }
    }

    const u32 first_channel = CHUNK * warp();
    Band::each([&](int strip, int place) {
        const u32 i = Band::row(strip), channel = first_channel + Band::col(place);
        if (first + i < op.rows.room && channel < op.key_size) {
            const u64 at = (u64(first + i) * op.key_heads + key_head) * op.key_size + channel;
            g.dq[at] = narrow<T>(i < live ? dq(strip, place) : 0);
            g.dk[at] = narrow<T>(i < live ? dk(strip, place) : 0);
        }
    });
}
