// What ranking objectives share. One warp walks the records in turn, and lane `i` holds a record's response `i`.

struct Records {
    Rows rows;
    const float* log_probs;
    const u32* numbers;
    const float* scores;
    // The loss adds to `totals`, and its gradient writes `slopes`; the other is null.
    float *totals, *slopes;
    Scalars* scalars;
};

struct Response {
    u32 first, end;
    float log_prob, score, log_ratio;
};

struct RecordLoss {
    float loss, margin, accuracy;
    // The loss's derivative by the log-probability of this lane's response.
    float slope;
};

template <class U> INLINE U of_lane(U x, u32 source) { return __shfl_sync(WHOLE_WARP, x, source); }

// The response that starts at `first`. DPO takes a small difference of these sums, so they are f64.
INLINE Response read_response(const Records& op, u32 first, u32 live) {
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
    return {first, end, float(sum), score, float(sum - score)};
}

// `record_loss` takes this lane's response and the number of responses.
template <class F> INLINE void for_each_record(const Records& op, F record_loss) {
    const u32 live = op.rows.live();
    const float loss_weight = op.scalars->loss_weight;
    float loss = 0, margin = 0, accuracy = 0;
    for (u32 row = 0; row < live;) {
        Response own = {0, 1, 0, 0, 0};
        u32 count = 0;
        do {
            if (op.numbers[row] >= 32) return op.scalars->refuse_index();
            const Response next = read_response(op, row, live);
            if (lane() == count++) own = next;
            row = next.end;
        } while (row < live && op.numbers[row] > op.numbers[row - 1]);

        const RecordLoss record = record_loss(own, count);
        loss += record.loss, margin += record.margin, accuracy += record.accuracy;
        for (u32 response = 0; op.slopes && response < count; response++) {
            const float value = loss_weight * of_lane(record.slope, response);
            const u32 first = of_lane(own.first, response), end = of_lane(own.end, response);
            for (u32 at = first + lane(); at < end; at += 32) op.slopes[at] = value;
        }
    }
    for (u32 at = live + lane(); op.slopes && at < op.rows.room; at += 32) op.slopes[at] = 0;
    if (op.totals && lane() < 3) op.totals[lane()] += loss_weight * (lane() == 0 ? loss : lane() == 1 ? margin : accuracy);
}
