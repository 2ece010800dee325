// RRHF and DPO. One warp walks the records in turn, and lane `i` holds a record's response `i`.

struct Ranking {
    Rows rows;
    u32 is_dpo;
    // RRHF's weight or DPO's beta.
    float factor, length_penalty;
    const float* log_probs;
    const u32* numbers;
    const float* scores;
    // The loss adds to `totals`, and its gradient writes `slopes`; the other is null.
    float *totals, *slopes;
    Scalars* scalars;
};

struct Response {
    u32 first, end;
    float log_prob, score;
};

template <class U> INLINE U of_lane(U x, u32 source) { return __shfl_sync(WHOLE_WARP, x, source); }

// The response that starts at `first`. DPO takes a small difference of these sums, so they are f64.
INLINE Response read_response(const Ranking& op, u32 first, u32 live) {
    double sum = 0;
    u32 end = first, taken = 32;
    while (taken == 32) {
        const u32 row = end + lane();
        const bool same = row < live && op.numbers[row] == op.numbers[first];
        taken = reduce_lanes<32>(same ? 32 : lane(), [](u32 a, u32 b) { return min(a, b); });
        if (lane() < taken) sum += op.log_probs[row];
        end += taken;
    }
    const float score = op.scores[first];
    sum = reduce_lanes<32>(sum, Plus());
    return {first, end, float(op.is_dpo ? sum - score : sum), score};
}

KERNEL(32) rank_responses(Ranking op) {
    const u32 live = op.rows.live();
    const float loss_weight = op.scalars->loss_weight;
    float loss = 0, margin = 0, accuracy = 0;
    for (u32 row = 0; row < live;) {
        Response own = {0, 1, 0, 0};
        u32 count = 0;
        do {
            if (op.numbers[row] >= 32) return op.scalars->refuse_index();
            const Response next = read_response(op, row, live);
            if (lane() == count++) own = next;
            row = next.end;
        } while (row < live && op.numbers[row] > op.numbers[row - 1]);

        float slope = 0;
        if (op.is_dpo) {
            if (count != 2) return op.scalars->refuse_index();
            const float lead = op.factor * (of_lane(own.log_prob, 0) - of_lane(own.log_prob, 1));
            slope = (lane() == 0 ? -op.factor : op.factor) / (1 + expf(lead));
            loss += log1pf(expf(-fabsf(lead))) - fminf(lead, 0);
            margin += lead;
            accuracy += lead > 0;
        } else {
            const float length = own.end - own.first, share = 1 / powf(length, op.length_penalty);
            const float rated = own.log_prob * share;
            // Each pair counts in the lane of its better response.
            float own_loss = 0, leads = 0, right = 0, pairs = 0;
            bool is_best = lane() < count;
            for (u32 other = 0; other < count; other++) {
                const float lead = rated - of_lane(rated, other), score = of_lane(own.score, other);
                if (lane() >= count) continue;
                if (score < own.score) {
                    leads += lead, right += lead > 0, pairs += 1;
                    if (!(lead >= 0)) own_loss -= op.factor * lead, slope -= op.factor * share;
                }
                if (score > own.score && !(lead <= 0)) slope += op.factor * share;
                is_best &= score < own.score || (score == own.score && other >= lane());
            }
            if (is_best) own_loss -= own.log_prob / length, slope -= 1 / length;
            pairs = fmaxf(reduce_lanes<32>(pairs, Plus()), 1);
            loss += reduce_lanes<32>(own_loss, Plus());
            margin += reduce_lanes<32>(leads, Plus()) / pairs;
            accuracy += reduce_lanes<32>(right, Plus()) / pairs;
        }
        for (u32 response = 0; op.slopes && response < count; response++) {
            const float value = loss_weight * of_lane(slope, response);
            const u32 first = of_lane(own.first, response), end = of_lane(own.end, response);
            for (u32 at = first + lane(); at < end; at += 32) op.slopes[at] = value;
        }
    }
    for (u32 at = live + lane(); op.slopes && at < op.rows.room; at += 32) op.slopes[at] = 0;
    if (op.totals && lane() < 3) op.totals[lane()] += loss_weight * (lane() == 0 ? loss : lane() == 1 ? margin : accuracy);
}
