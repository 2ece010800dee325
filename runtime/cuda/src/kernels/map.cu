// A formula applied to each element.

struct Map {
    Rows rows;
    u64 cols;
    Strided<const T> in[INPUTS];
    Strided<T> out[RESULTS];
    // A bit for each operand that is one row for every row.
    u32 broadcast;
    // Whether any operand is one of those, or has gaps. Otherwise no element's row matters.
    u32 needs_rows;
};

KERNEL(SWEEP_THREADS) map(Map op) {
    const u64 live = op.rows.live() * op.cols;
    by_width(op.cols, [&](auto zeros) {
        using V = decltype(zeros);
        across_grid(op.rows.room * op.cols, zeros, [&](V, u64 at) {
            const u32 row = op.needs_rows ? at / op.cols : 0;
            V in[INPUTS] = {}, out[RESULTS] = {};
            if (at < live) {
                UNROLL for (int input = 0; input < INPUTS; input++)
                    in[input] = V::load(op.in[input].at(op.broadcast >> input & 1 ? at - row * op.cols : at, row));
                UNROLL for (int i = 0; i < V::WIDTH; i++) {
                    const auto results = formula(Vec<INPUTS>::of([&](int input) { return in[input][i]; }));
                    UNROLL for (int result = 0; result < RESULTS; result++)
                        out[result][i] = results[result];
                }
            }
            UNROLL for (int result = 0; result < RESULTS; result++)
                out[result].store(op.out[result].at(at, row));
        });
    });
}
