// Ops that give each row a block of threads.

// Where this block's row starts, in a matrix of `cols` columns.
INLINE u64 row_offset(u32 cols) { return u64(blockIdx.x) * cols; }

INLINE void copy_row(const T* __restrict__ from, T* __restrict__ to, u32 cols) {
    across_block(cols, [&](auto v, u32 col) { v.load(from + col).store(to + col); });
}

// Whether `index` is below `limit`. If not, the pass is refused.
INLINE bool check_index(u32 index, u32 limit, Scalars* scalars) {
    if (index >= limit && threadIdx.x == 0) scalars->refuse_index();
    return index < limit;
}

KERNEL(SWEEP_THREADS) dropout(Rows rows, u32 cols, Dropout mask, const T* __restrict__ x, T* __restrict__ out) {
    x += row_offset(cols), out += row_offset(cols);
    if (blockIdx.x >= rows.live()) return clear_row(out, cols);
    const u32 seed = mask.seed(blockIdx.x);
    across_block(cols, [&](auto v, u32 col) {
        const auto values = v.load(x + col);
        v.of([&](int i) { return mask.apply(seed, col + i, values[i]); }).store(out + col);
    });
}

KERNEL(SWEEP_THREADS) gather_rows(Rows rows, u32 cols, Rows table_rows, const T* table, const u32* ids, T* out,
                                  Scalars* scalars) {
    out += row_offset(cols);
    if (blockIdx.x >= rows.live() || !check_index(ids[blockIdx.x], table_rows.live(), scalars))
        return clear_row(out, cols);
    copy_row(table + u64(ids[blockIdx.x]) * cols, out, cols);
}

// Each row looks for itself among the ascending `picks`, so that it is written once, with the sum of its repeats.
KERNEL(SWEEP_THREADS) scatter_rows(Rows rows, u32 cols, Rows picked, const T* x, const u32* picks, T* out,
                                   Scalars* scalars) {
    const u32 row = blockIdx.x, count = picked.live();
    if (row < count) check_index(picks[row], row + 1 < count ? min(picks[row + 1] + 1, rows.live()) : rows.live(), scalars);
    if (row >= rows.room) return;
    u32 low = 0;
    for (u32 high = count; low < high;) {
        const u32 middle = (low + high) / 2;
        if (picks[middle] < row) low = middle + 1;
        else high = middle;
    }
    out += row_offset(cols);
    if (low == count || picks[low] != row) return clear_row(out, cols);
    across_block(cols, [&](auto v, u32 col) {
        auto total = v.load(x + u64(low) * cols + col);
        ROLLED for (u32 pick = low + 1; pick < count && picks[pick] == row; pick++) {
            const auto values = v.load(x + u64(pick) * cols + col);
            total = v.of([&](int i) { return total[i] + values[i]; });
        }
        total.store(out + col);
    });
}

// The first token with an id adds up all the tokens with that id, in order. So there is no atomic and no sort.
KERNEL(SWEEP_THREADS) embed_grad(Rows rows, u32 cols, u32 vocabulary, u32 padding, const T* dy, const u32* ids,
                                 float* sum, Scalars* scalars) {
    const u32 token = blockIdx.x, live = rows.live();
    if (token >= live || !check_index(ids[token], vocabulary, scalars) || ids[token] == padding) return;
    const u32 id = ids[token];
    bool repeats = false;
    for (u32 earlier = threadIdx.x; earlier < token; earlier += blockDim.x) repeats |= ids[earlier] == id;
    if (reduce_block(repeats, Plus()) > 0) return;

    sum += u64(id) * cols;
    by_width(cols, [&](auto total) {
        constexpr int W = total.WIDTH;
        ROLLED for (u32 first_col = 0; first_col < cols; first_col += blockDim.x * W) {
            const u32 col = first_col + threadIdx.x * W;
            if (col < cols) total = total.load(sum + col);
            ROLLED for (u32 first = token; first < live; first += 32) {
                u32 matches = __ballot_sync(WHOLE_WARP, first + lane() < live && ids[first + lane()] == id);
                ROLLED for (; matches && col < cols; matches &= matches - 1) {
                    const auto values = total.load(dy + u64(first + __ffs(matches) - 1) * cols + col);
                    UNROLL for (int i = 0; i < W; i++)
                        total[i] += values[i];
                }
            }
            if (col < cols) total.store(sum + col);
        }
    });
}

// A thread takes a vector of pairs, or a vector of the channels that pass unchanged. `sign` is -1 for the inverse.
KERNEL(SWEEP_THREADS) rope(Rows rows, u32 cols, u32 x_pitch, u32 out_pitch, u32 head_size, u32 pairs,
                           u32 longest, float sign,
                           const T* __restrict__ x, const float* __restrict__ angles, const u32* positions,
                           T* __restrict__ out, Scalars* scalars) {
    x += row_offset(x_pitch), out += row_offset(out_pitch);
    if (blockIdx.x >= rows.live() || !check_index(positions[blockIdx.x], longest, scalars)) return clear_row(out, cols);
    angles += u64(positions[blockIdx.x]) * 2 * pairs;
    const u32 per_head = head_size - pairs, items = cols / head_size * per_head;
    by_width(head_size | pairs, [&](auto v) {
        ROLLED for (u32 item = threadIdx.x * v.WIDTH; item < items; item += blockDim.x * v.WIDTH) {
            const u32 channel = item % per_head, first = item / per_head * head_size + channel, second = first + pairs;
            auto b = v.load(x + second);
            if (channel < pairs) {
                const auto a = v.load(x + first), cos = v.load(angles + channel),
                           sin = v.load(angles + pairs + channel);
                v.of([&](int i) { return a[i] * cos[i] - b[i] * (sign * sin[i]); }).store(out + first);
                b = v.of([&](int i) { return b[i] * cos[i] + a[i] * (sign * sin[i]); });
            }
            b.store(out + second);
        }
    });
}

// The same with pairs of neighbours. A thread takes a vector of channels, and reads a partner that it does not hold.
KERNEL(SWEEP_THREADS) rope_interleaved(Rows rows, u32 cols, u32 x_pitch, u32 out_pitch, u32 head_size, u32 pairs,
                                       u32 longest, float sign,
                                       const T* __restrict__ x, const float* __restrict__ angles, const u32* positions,
                                       T* __restrict__ out, Scalars* scalars) {
    x += row_offset(x_pitch), out += row_offset(out_pitch);
    if (blockIdx.x >= rows.live() || !check_index(positions[blockIdx.x], longest, scalars)) return clear_row(out, cols);
    angles += u64(positions[blockIdx.x]) * 2 * pairs;
    by_width(head_size | 2 * pairs, [&](auto v) {
        constexpr int W = v.WIDTH;
        ROLLED for (u32 col = threadIdx.x * W; col < cols; col += blockDim.x * W) {
            const u32 first = col % head_size;
            const auto own = v.load(x + col);
            const auto turned = [&](int i) {
                const u32 channel = first + i;
                const float partner = W == 1 ? widen(x[col - first + (first ^ 1)]) : own[(i ^ 1) % W];
                return own[i] * angles[channel / 2] +
                       partner * ((channel % 2 ? sign : -sign) * angles[pairs + channel / 2]);
            };
            (first < 2 * pairs ? v.of(turned) : own).store(out + col);
        }
    });
}

// Where the columns of one part of a `Split` lie in a row: `width` of them from `first` on, in every `round`.
struct Places {
    u32 pitch, round, first, width;

    INLINE u32 of(u32 col) const { return col / width * round + first + col % width; }
};

// Copies `cols` columns between two matrices.
KERNEL(SWEEP_THREADS) move_columns(Rows rows, u32 cols, Places source, const T* __restrict__ from, Places target,
                                   T* __restrict__ to) {
    from += row_offset(source.pitch), to += row_offset(target.pitch);
    const bool live = blockIdx.x < rows.live();
    by_width(source.round | source.first | source.width | target.round | target.first | target.width, [&](auto zeros) {
        ROLLED for (u32 col = threadIdx.x * zeros.WIDTH; col < cols; col += blockDim.x * zeros.WIDTH) {
            (live ? zeros.load(from + source.of(col)) : zeros).store(to + target.of(col));
        }
    });
}
