// RRHF. Each pair of responses counts in the lane of its better one.

#ifdef ELEMENT_IS_f32
KERNEL(32) rrhf(Records op, float weight, float length_penalty) {
    for_each_record(op, [&](Response own, u32 count) {
        const float length = own.end - own.first, share = 1 / powf(length, length_penalty);
        const float rated = own.log_prob * share;
        float loss = 0, slope = 0, leads = 0, right = 0, pairs = 0;
        bool is_best = lane() < count;
        for (u32 other = 0; other < count; other++) {
            const float lead = rated - of_lane(rated, other), score = of_lane(own.score, other);
            if (lane() >= count) continue;
            if (score < own.score) {
                leads += lead, right += lead > 0, pairs += 1;
                if (!(lead >= 0)) loss -= weight * lead, slope -= weight * share;
            }
            if (score > own.score && !(lead <= 0)) slope += weight * share;
            is_best &= score < own.score || (score == own.score && other >= lane());
        }
        if (is_best) loss -= own.log_prob / length, slope -= 1 / length;
        const auto total = [](float x) { return reduce_lanes<32>(x, Plus()); };
        pairs = fmaxf(total(pairs), 1);
        return RecordLoss{total(loss), total(leads) / pairs, total(right) / pairs, slope};
    });
}
#endif
