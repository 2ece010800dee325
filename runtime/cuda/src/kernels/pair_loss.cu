// A formula of a chosen and a rejected response, as `Ranking::Pair` defines it.

KERNEL(32) pair_loss(Records op) {
    for_each_record(op, [&](Response own, u32 count) {
        if (count != 2) op.scalars->refuse_index();
        const Vec<3> sums = {own.log_prob, own.log_ratio, float(own.end - own.first)};
        const auto results = formula(Vec<INPUTS>::of([&](int input) { return of_lane(sums[input % 3], input / 3); }));
        return RecordLoss{results[0], results[1], float(results[1] > 0), lane() == 0 ? results[2] : results[3]};
    });
}
