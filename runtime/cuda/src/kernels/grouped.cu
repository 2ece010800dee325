// Grouped products. A block finds its expert in the spans, narrows its product to that expert's rows and matrices, and
// then makes a tile as `gemm.cu` does. So the grid depends only on the bucket, and the host never sees the spans.

struct Grouping {
    const u32* spans;
    Rows routed;
    u32 experts;
    // Whether the result is a stack, which has the routed rows in its depth.
    u32 stacked;
};

struct GroupedBatch {
    Batch batch;
    Grouping groupings[MAX_PRODUCTS];
};

// A block's part in a grouped product. The rows beyond the count are one more expert's, of which none is live.
struct Part {
    u32 expert, start, end;
    // The tiles of rows that the earlier experts have.
    u32 tiles_before;
};

// The whole warp looks for the expert that has tile number `down` of the rows, unless `expert` is given.
INLINE Part find_part(const Grouping& grouping, u32 down, u32 expert, Scalars* scalars) {
    const u32 live = grouping.routed.live(), experts = grouping.experts;
    Part found = {};
    bool bad = grouping.spans[0] != 0 || grouping.spans[experts] != live;
    ROLLED for (u32 first = 0, earlier = 0; first <= experts; first += 32) {
        const u32 own = first + lane(), start = own <= experts ? grouping.spans[own] : 0;
        const u32 end = own < experts ? grouping.spans[own + 1] : own == experts ? grouping.routed.room : 0;
        const u32 tiles = (end - start + TILE_M - 1) / TILE_M;
        bad |= end < start;
        u32 through = tiles;
        UNROLL for (int distance = 1; distance < 32; distance *= 2) {
            const u32 below = __shfl_sync(WHOLE_WARP, through, lane() - distance);
            if (lane() >= distance) through += below;
        }
        through += earlier;
        if (grouping.stacked ? own == expert : through - tiles <= down && down < through)
            found = {own, start, end, through - tiles};
        earlier = __shfl_sync(WHOLE_WARP, through, 31);
    }
    if (__any_sync(WHOLE_WARP, bad)) {
        if (threadIdx.x == 0) scalars->refuse_index();
        return {~0u};
    }
    // At most one lane has found anything.
    const auto of_finder = [](u32 x) { return reduce_lanes<32>(x, Larger()); };
    return {of_finder(found.expert), of_finder(found.start), of_finder(found.end), of_finder(found.tiles_before)};
}

INLINE Term term_of(Part part, Term term, u32 cols) {
    term.left.data += u64(part.start) * term.left.pitch;
    if (term.dropout.keys) term.dropout.keys += part.start;
    if (term.layout == TN) {
        term.right.data += u64(part.start) * term.right.pitch;
        term.depth = {nullptr, 0, part.end - part.start};
        return term;
    }
    const u64 elements = u64(term.layout == NT ? cols : term.depth.room) * term.right.pitch;
    if (term.coded.codes) term.coded = term.coded.matrix(part.expert, elements);
    else term.right.data += part.expert * elements;
    return term;
}

INLINE Epilogue epilogue_of(Part part, Epilogue epilogue, const Grouping& grouping) {
    u32 first_row = part.start;
    if (grouping.stacked) epilogue.rows.room /= grouping.experts, first_row = part.expert * epilogue.rows.room;
    else epilogue.rows.first = part.start, epilogue.rows.room = part.end - part.start;
    const u64 bytes = u64(first_row) * epilogue.pitch * (epilogue.wide ? sizeof(float) : sizeof(T));
    epilogue.out = static_cast<u8*>(epilogue.out) + bytes;
    if (epilogue.start) epilogue.start = static_cast<const u8*>(epilogue.start) + bytes;
    return epilogue;
}

// Terms that are made here take registers, which a kernel's parameters do not. So one block fewer shares a processor.
KERNEL(THREADS, BLOCKS - 1) GROUPED(const __grid_constant__ GroupedBatch grouped, Scalars* scalars) {
    __shared__ Product product;
    __shared__ Term terms[MAX_TERMS];
    const u32 number = blockIdx.x % grouped.batch.count, tile = blockIdx.x / grouped.batch.count;
    const Product& whole = grouped.batch.products[number];
    const Grouping& grouping = grouped.groupings[number];
    const u32 along = (whole.epilogue.cols + TILE_N - 1) / TILE_N, count = whole.end_term - whole.first_term;
    if (blockIdx.y >= (grouping.stacked ? grouping.experts : 1)) return;

    const Part part = find_part(grouping, tile / along, blockIdx.y, scalars);
    // An idle expert has no rows of a result, and adds nothing to a sum.
    const bool idle = part.start == part.end && (!grouping.stacked || whole.epilogue.start == whole.epilogue.out);
    if (idle || part.expert > grouping.experts) return;
    if (threadIdx.x < count)
        terms[threadIdx.x] = term_of(part, grouped.batch.terms[whole.first_term + threadIdx.x], whole.epilogue.cols);
    if (threadIdx.x == 32) product = {epilogue_of(part, whole.epilogue, grouping), 0, count, 1};
    __syncthreads();
    make_tile(product, terms, grouping.stacked ? tile : tile - part.tiles_before * along, 0);
}
