// Routing to experts, and the balancing loss. `ftc_ir::op::experts` describes the tables.

// This warp's token, in a kernel that gives each one a warp.
INLINE u32 warp_token() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

template <class F> INLINE void across_warp(u32 count, F body) {
    ROLLED for (u32 at = lane(); at < count; at += 32)
        body(at);
}

template <class F> INLINE float warp_sum(u32 count, F term) {
    float sum = 0;
    across_warp(count, [&](u32 at) { sum += term(at); });
    return reduce_lanes<32>(sum, Plus());
}

// One number that orders a token's experts: by key in the total order of floats, then the lower first.
INLINE u64 standing(float key, u32 expert) {
    const u32 bits = __float_as_uint(key);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~expert;
}

// `ftc_ir::op::RouterTopK`.
struct Router {
    Rows rows;
    u32 experts, k, renormalize, sigmoid;
    float eps;
    // May be null.
    const float* gains;

    INLINE float gain(u32 expert) const { return gains ? gains[expert] : 1; }
};

// A bit for each of the `kept` best groups. Each lane ranks one group.
template <class F> INLINE u32 best_groups(const Router& op, u32 groups, u32 kept, F key) {
    const u32 size = op.experts / groups;
    u64 own = 0;
    if (lane() < groups) {
        u64 best = 0, second = 0;
        ROLLED for (u32 expert = lane() * size; expert < (lane() + 1) * size; expert++) {
            const u64 next = standing(key(expert), expert);
            second = max(second, next < best ? next : best);
            best = max(best, next);
        }
        own = standing(op.sigmoid ? key(~u32(best)) + key(~u32(second)) : key(~u32(best)), lane());
    }
    u32 bits = 0;
    ROLLED for (u32 round = 0; round < kept; round++) {
        const u32 group = ~u32(reduce_lanes<32>(own, Larger()));
        bits |= 1u << group;
        if (group == lane()) own = 0;
    }
    return bits;
}

#ifdef ELEMENT_IS_f32
// Only a sigmoid has `biases`.
KERNEL(SWEEP_THREADS) router_top_k(Router op, u32 groups, u32 kept, const float* __restrict__ logits,
                                   const float* biases, float* weights, u32* choices, float* probabilities) {
    const u64 token = warp_token();
    const u32 experts = op.experts, k = op.k;
    if (token >= op.rows.room) return;
    logits += token * experts, probabilities += token * experts, weights += token * k, choices += token * k;
    if (token >= op.rows.live()) {
        across_warp(k, [&](u32 choice) { weights[choice] = 0, choices[choice] = 0; });
        return across_warp(experts, [&](u32 expert) { probabilities[expert] = 0; });
    }
    float largest = 0, chosen = op.eps;
    const auto power = [&](u32 expert) {
        return op.sigmoid ? Sigmoid(logits[expert]) : exponential(logits[expert] - largest);
    };
    const auto key = [&](u32 expert) { return op.sigmoid ? power(expert) + biases[expert] : logits[expert]; };
    const u32 size = experts / groups, open = kept < groups ? best_groups(op, groups, kept, key) : ~0u;
    u64 last = 0;
    ROLLED for (u32 choice = 0; choice < k; choice++) {
        u64 best = 0;
        across_warp(experts, [&](u32 expert) {
            const u64 own = standing(key(expert), expert);
            if ((open >> expert / size & 1) && (choice == 0 || own < last)) best = max(best, own);
        });
        last = reduce_lanes<32>(best, Larger());
        const u32 expert = ~u32(last);
        if (choice == 0) largest = logits[expert];
        chosen += power(expert);
        if (choice % 32 == lane()) choices[choice] = expert;
    }
    const float total = op.sigmoid ? 1 : warp_sum(experts, power);
    across_warp(experts, [&](u32 expert) { probabilities[expert] = power(expert) / total; });
    // By way of the probabilities, so that a NaN among any of a softmax's logits reaches the weights.
    across_warp(k, [&](u32 choice) {
        const u32 expert = choices[choice];
        weights[choice] = power(expert) / total / (op.renormalize ? chosen / total : 1) * op.gain(expert);
    });
}

// `stats_grad` may be null, and `dgains` is where there are no gains.
KERNEL(SWEEP_THREADS) router_top_k_grad(Router op, const float* dweights, const u32* choices, const float* p,
                                        const float* stats_grad, float* dlogits, float* dgains, Scalars* scalars) {
    const u64 token = warp_token();
    const u32 experts = op.experts, k = op.k;
    if (token >= op.rows.room) return;
    p += token * experts, dlogits += token * experts, dweights += token * k, choices += token * k;
    const bool live = token < op.rows.live(),
               bad = live && warp_sum(k, [&](u32 choice) { return choices[choice] >= experts; }) > 0;
    if (bad && lane() == 0) scalars->refuse_index();
    if (bad || !live) {
        if (dgains) across_warp(experts, [&](u32 expert) { dgains[token * experts + expert] = 0; });
        return across_warp(experts, [&](u32 expert) { dlogits[expert] = 0; });
    }

    const auto dunscaled = [&](u32 choice) { return dweights[choice] * op.gain(choices[choice]); };
    const float total = op.eps + warp_sum(k, [&](u32 choice) { return p[choices[choice]]; });
    const float weighted = warp_sum(k, [&](u32 choice) { return p[choices[choice]] * dunscaled(choice); });
    const auto over_choices = [&](u32 expert, float sum, auto term) {
        ROLLED for (u32 choice = 0; choice < k; choice++) {
            if (choices[choice] == expert) sum += term(choice);
        }
        return sum;
    };
    const auto dp = [&](u32 expert) {
        return over_choices(expert, stats_grad ? stats_grad[expert] : 0, [&](u32 choice) {
            return op.renormalize ? (dunscaled(choice) - weighted / total) / total : dunscaled(choice);
        });
    };
    const float mean = op.sigmoid ? 0 : warp_sum(experts, [&](u32 expert) { return p[expert] * dp(expert); });
    across_warp(experts, [&](u32 expert) {
        dlogits[expert] = p[expert] * (op.sigmoid ? dp(expert) * (1 - p[expert]) : dp(expert) - mean);
        const auto share = [&](u32 choice) { return dweights[choice] * p[expert] / (op.renormalize ? total : 1); };
        if (dgains) dgains[token * experts + expert] = over_choices(expert, 0, share);
    });
}
#endif

struct Route {
    u32 row, pair;
};

#ifdef ELEMENT_IS_f32
// A block places one expert's pairs. Each warp takes a run of all the pairs twice: to count, and then to place.
KERNEL(SWEEP_THREADS) sort_routes(Rows pairs, u32 experts, const u32* __restrict__ choices, Route* routes, u32* spans,
                                  Scalars* scalars) {
    constexpr u32 WARPS = SWEEP_THREADS / 32;
    __shared__ u32 lower_of[WARPS], own_of[WARPS];
    const u32 expert = blockIdx.x, warp = threadIdx.x / 32, live = pairs.live();
    const u32 run = (live + SWEEP_THREADS - 1) / SWEEP_THREADS * 32, start = min(warp * run, live),
              end = min(start + run, live);
    u32 lower = 0, own = 0;
    bool bad = false;
#pragma unroll 4
    for (u32 pair = start + lane(); pair < end; pair += 32) {
        lower += choices[pair] < expert, own += choices[pair] == expert, bad |= choices[pair] >= experts;
    }
    if (bad && expert == 0) scalars->refuse_index();
    lower = reduce_lanes<32>(lower, Plus()), own = reduce_lanes<32>(own, Plus());
    if (lane() == 0) lower_of[warp] = lower, own_of[warp] = own;
    __syncthreads();

    u32 row = 0;
    UNROLL for (u32 other = 0; other < WARPS; other++)
        row += lower_of[other] + (other < warp ? own_of[other] : 0);
    if (threadIdx.x == 0) spans[expert] = row;
    if (threadIdx.x == 0 && expert == 0) spans[experts] = live;
    ROLLED for (u32 first = start; first < end; first += 32) {
        const u32 pair = first + lane();
        const bool mine = pair < end && choices[pair] == expert;
        const u32 matches = __ballot_sync(WHOLE_WARP, mine), place = row + __popc(matches & (1u << lane()) - 1);
        if (mine) routes[pair].row = place, routes[place].pair = pair;
        row += __popc(matches);
    }
    across_grid(pairs.room - live, Vec<1>{}, [&](auto, u64 at) { routes[live + at] = {}; });
}
#endif

KERNEL(SWEEP_THREADS) dispatch(Rows rows, u32 cols, u32 k, const T* __restrict__ x, const Route* routes,
                               const float* weights, T* __restrict__ out, Scalars* scalars) {
    out += row_offset(cols);
    if (blockIdx.x >= rows.live() || !check_index(routes[blockIdx.x].pair, rows.live(), scalars))
        return clear_row(out, cols);
    const u32 pair = routes[blockIdx.x].pair;
    const float weight = weights ? weights[pair] : 1;
    x += u64(pair / k) * cols;
    across_block(cols, [&](auto v, u32 col) {
        const auto values = v.load(x + col);
        v.of([&](int i) { return weight * values[i]; }).store(out + col);
    });
}

// Whether this block's token is live, and all its rows exist.
INLINE bool has_rows(Rows tokens, u32 k, const Route* routes, Scalars* scalars) {
    bool good = blockIdx.x < tokens.live();
    ROLLED for (u32 choice = 0; good && choice < k; choice++)
        good = check_index(routes[choice].row, tokens.live() * k, scalars);
    return good;
}

KERNEL(SWEEP_THREADS) combine(Rows tokens, u32 cols, u32 k, const T* __restrict__ routed, const Route* routes,
                              const float* weights, T* __restrict__ out, Scalars* scalars) {
    out += row_offset(cols), routes += row_offset(k);
    if (!has_rows(tokens, k, routes, scalars)) return clear_row(out, cols);
    across_block(cols, [&](auto sum, u32 col) {
        ROLLED for (u32 choice = 0; choice < k; choice++) {
            const float weight = weights ? weights[row_offset(k) + choice] : 1;
            const auto values = sum.load(routed + u64(routes[choice].row) * cols + col);
            UNROLL for (int i = 0; i < sum.WIDTH; i++)
                sum[i] += weight * values[i];
        }
        sum.store(out + col);
    });
}

KERNEL(SWEEP_THREADS) combine_weight_grad(Rows tokens, u32 cols, u32 k, const T* dy, const T* routed,
                                          const Route* routes, float* dweights, Scalars* scalars) {
    dy += row_offset(cols), routes += row_offset(k), dweights += row_offset(k);
    const bool live = has_rows(tokens, k, routes, scalars);
    ROLLED for (u32 choice = 0; choice < k; choice++) {
        float sum = 0;
        if (live) {
            const T* row = routed + u64(routes[choice].row) * cols;
            across_block(cols, [&](auto v, u32 col) {
                const auto a = v.load(dy + col), b = v.load(row + col);
                UNROLL for (int i = 0; i < v.WIDTH; i++)
                    sum += a[i] * b[i];
            });
        }
        sum = reduce_block(sum, Plus());
        if (threadIdx.x == 0) dweights[choice] = sum;
    }
}

#ifdef ELEMENT_IS_f32
KERNEL(SWEEP_THREADS) routed_keys(Rows rows, u32 k, const u32* keys, const Route* routes, u32* out, Scalars* scalars) {
    across_grid(rows.room, Vec<1>{}, [&](auto, u64 row) {
        const u32 live = rows.live(), pair = row < live ? routes[row].pair : live;
        if (row < live && pair >= live) scalars->refuse_index();
        out[row] = pair < live ? Dropout::mix(keys[pair / k] + pair % k) : 0;
    });
}

// A block for each expert.
KERNEL(SWEEP_THREADS) router_stats(Rows rows, u32 experts, const float* probabilities, const u32* spans, float* router_stats) {
    const u32 expert = blockIdx.x;
    float sum = 0;
    for (u32 token = threadIdx.x; token < rows.live(); token += blockDim.x)
        sum += probabilities[u64(token) * experts + expert];
    sum = reduce_block(sum, Plus());
    if (threadIdx.x == 0) router_stats[expert] += spans[expert + 1] - spans[expert], router_stats[experts + expert] += sum;
}

// One warp.
KERNEL(SWEEP_THREADS) balance_loss(u32 experts, u32 k, float weight, const float* router_stats, float* loss, float* stats_grad,
                                   const Scalars* scalars) {
    const float tokens = warp_sum(experts, [&](u32 expert) { return router_stats[expert]; }) / k;
    const float factor =
        tokens == 0 ? 0 : weight * scalars->loss_weight * scalars->scored * experts / (tokens * tokens);
    const float total = warp_sum(
        experts, [&](u32 expert) { return (stats_grad[expert] = factor * router_stats[expert]) * router_stats[experts + expert]; });
    if (lane() == 0) *loss += total;
}
#endif
