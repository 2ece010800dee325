// The softmax over a chunk of logits, between the head's matrix products.

struct Softmax {
    Rows rows;
    u32 vocabulary, pitch;
    Cap cap;
    const float* logits;
    const u32* targets;
    // The operands of the gradient alone. Without them the row is scored here, and its weight is that of SFT.
    const float *given_weights, *given_lse;
    // Each may be null.
    float *log_probs, *lse;
    T* gradients;
    Scalars* scalars;

    template <class V> INLINE V load(V v, const float* from) const {
        v = v.load(from);
        return cap.limit > 0 ? v.of([&](int i) { return cap.bend(v[i]); }) : v;
    }

    // The pitch aligns every row, so only the last few logits are taken singly.
    template <class F> INLINE void sweep(F body) const {
        const u32 whole = vocabulary / VECTOR * VECTOR;
#pragma unroll 2
        for (u32 id = threadIdx.x * VECTOR; id < whole; id += blockDim.x * VECTOR) body(Vec<VECTOR>{}, id);
        if (whole + threadIdx.x < vocabulary) body(Vec<1>{}, whole + threadIdx.x);
    }
};

KERNEL(SOFTMAX_THREADS) head_softmax(Softmax op) {
    const u32 row = blockIdx.x;
    const float* __restrict__ logits = op.logits + row_offset(op.pitch);
    T* __restrict__ gradients = op.gradients + row_offset(op.pitch);
    const bool live = row < op.rows.live() && check_index(op.targets[row], op.vocabulary, op.scalars);
    const u32 target = live ? op.targets[row] : 0;

    float lse = 0, log_prob = 0, weight = -op.scalars->loss_weight;
    if (live && op.given_lse) {
        lse = op.given_lse[row], weight = op.given_weights[row];
    } else if (live) {
        float own_largest = LOWEST, sum = 0;
        op.sweep([&](auto v, u32 id) {
            v = op.load(v, logits + id);
            const float before = own_largest;
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                own_largest = max(own_largest, v[i]);
            sum *= exponential(before - own_largest);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                sum += exponential(v[i] - own_largest);
        });
        const float largest = reduce_block(own_largest, Larger());
        const float log_sum = logf(reduce_block(sum * exponential(own_largest - largest), Plus()));
        lse = largest + log_sum, log_prob = op.cap(logits[target]) - largest - log_sum;
    }
    if (threadIdx.x == 0 && op.log_probs) op.log_probs[row] = log_prob;
    if (threadIdx.x == 0 && op.lse) op.lse[row] = lse;
    if (!op.gradients) return;
    if (!live) return op.sweep([&](auto zeros, u32 id) { zeros.store(gradients + id); });
    op.sweep([&](auto v, u32 id) {
        v = op.load(v, logits + id);
        const auto gradient = [&](int i) { return weight * ((id + i == target) - exponential(v[i] - lse)); };
        v.of([&](int i) { return gradient(i) * op.cap.slope(v[i]); }).store(gradients + id);
    });
}

// The target's logit less the largest other one. It may lose a NaN, which the row's log-probability shows.
KERNEL(SOFTMAX_THREADS) head_lead(Softmax op, float* leads) {
    const u32 row = blockIdx.x;
    const float* __restrict__ logits = op.logits + row_offset(op.pitch);
    float lead = 0;
    if (row < op.rows.live() && check_index(op.targets[row], op.vocabulary, op.scalars)) {
        const u32 target = op.targets[row];
        float rival = LOWEST;
        op.sweep([&](auto v, u32 id) {
            v = op.load(v, logits + id);
            UNROLL for (int i = 0; i < v.WIDTH; i++)
                rival = max(rival, id + i == target ? LOWEST : v[i]);
        });
        lead = op.cap(logits[target]) - reduce_block(rival, Larger());
    }
    if (threadIdx.x == 0) leads[row] = lead;
}

#ifdef ELEMENT_IS_f32
KERNEL(SWEEP_THREADS) sft_loss_grad(Rows rows, float* out, const Scalars* scalars) {
    across_grid(rows.room, Vec<1>{}, [&](auto, u64 row) { out[row] = row < rows.live() ? -scalars->loss_weight : 0; });
}

// `sum += Σ x`, or `sum -= weight · Σ x` if there is a weight. One block does it, so the order is fixed.
KERNEL(SWEEP_THREADS) add_total(Rows rows, const float* x, const float* weight, float* sum) {
    float total = 0;
    for (u32 row = threadIdx.x, live = rows.live(); row < live; row += blockDim.x) total += x[row];
    total = reduce_block(total, Plus());
    if (threadIdx.x == 0) *sum += weight ? -*weight * total : total;
}
#endif
