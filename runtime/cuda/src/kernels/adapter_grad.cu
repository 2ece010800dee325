// `dyᵀ · u` and `dy · b`, from one read of `dy`.
//
// A block takes a band of CHUNKS tiles across `dy`, down its share of the rows, for TILE_RANK of the rank. It leaves partial
// sums of both results, which `gemm_finish` adds up: the first's by shares, and the second's by bands.

constexpr int WARPS = 4, THREADS = 32 * WARPS, WARP_COLS = TILE_COLS / WARPS;
using DyTile = Tile<TILE_ROWS, TILE_COLS>;
using UTile = Tile<TILE_ROWS, TILE_RANK>;
using BTile = Tile<TILE_COLS, TILE_RANK>;
constexpr int STAGE_SIZE = DyTile::SIZE + UTile::SIZE + BTile::SIZE;
static_assert(TILE_ROWS == 16 * WARPS && STAGES * STAGE_SIZE * sizeof(T) <= SHARED_BYTES);

struct Adapter {
    const T *dy, *u, *b;
    float *db, *du;
    u32 dy_pitch, u_pitch, cols, rank;
    // The blocks across the grid that the earlier adapters have.
    u32 first_block;
};

struct Adapters {
    Adapter adapters[MAX_ADAPTERS];
    Rows rows;
    u32 count, share_rows;
};

struct Stage {
    DyTile dy;
    UTile u;
    BTile b;

    INLINE Stage(u32 turn) {
        dy.data = reinterpret_cast<T*>(shared_memory) + turn % STAGES * STAGE_SIZE;
        u.data = dy.data + DyTile::SIZE, b.data = u.data + UTile::SIZE;
    }
};

// Into a matrix that has `rows` and `cols` left at `to`. The rank is even.
template <int M> INLINE void store_within(Sums<M, TILE_RANK / 8>& sums, float* to, u32 pitch, int rows, u32 cols) {
    sums.each([&](int strip, int place) {
        if (place % 2 == 0 && int(sums.row(strip)) < rows && sums.col(place) < cols)
            Vec<2>{sums(strip, place), sums(strip, place + 1)}.store(to + sums.row(strip) * pitch + sums.col(place));
    });
}

KERNEL(THREADS) adapter_grad(const __grid_constant__ Adapters op) {
    u32 number = 0;
    while (number + 1 < op.count && op.adapters[number + 1].first_block <= blockIdx.x) number++;
    const Adapter& own = op.adapters[number];
    // Neighbouring blocks have the same band, which the later ones find in the cache.
    const u32 parts = (own.rank + TILE_RANK - 1) / TILE_RANK, place = blockIdx.x - own.first_block;
    const u32 band = place / parts, first_rank = place % parts * TILE_RANK, rank = own.rank - first_rank;
    const u32 first_col = band * CHUNKS * TILE_COLS, chunks = min((own.cols - first_col - 1) / TILE_COLS + 1, CHUNKS);
    const u32 first = blockIdx.y * op.share_rows, end = min(first + op.share_rows, op.rows.live());

    u32 next_row = first, next_chunk = 0, turn = 0;
    const auto fetch = [&](Stage to) {
        if (next_row < end) {
            const u32 col = first_col + next_chunk * TILE_COLS, rows = end - next_row, cols = own.cols - col;
            to.dy.fetch<THREADS>(own.dy + u64(next_row) * own.dy_pitch + col, own.dy_pitch, rows, cols);
            to.u.fetch<THREADS>(own.u + u64(next_row) * own.u_pitch + first_rank, own.u_pitch, rows, rank);
            to.b.fetch<THREADS>(own.b + u64(col) * own.rank + first_rank, own.rank, cols, rank);
            if (++next_chunk == chunks) next_chunk = 0, next_row += TILE_ROWS;
        }
        commit_copies();
    };
    ROLLED for (u32 ahead = 0; ahead < STAGES - 1; ahead++)
        fetch(Stage(ahead));

    const u32 warp_row = 16 * warp(), warp_col = WARP_COLS * warp();
    Sums<WARP_COLS / 16, TILE_RANK / 8> db[CHUNKS] = {};
    ROLLED for (u32 row = first; row < end; row += TILE_ROWS) {
        Sums<1, TILE_RANK / 8> du = {};
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk >= chunks) continue;
            await_copies<STAGES - 2>();
            __syncthreads();
            fetch(Stage(turn + STAGES - 1));
            const Stage now(turn++);
            multiply<TILE_COLS, ALONG, ACROSS>(du, now.dy.from(warp_row, 0), now.b);
            multiply<TILE_ROWS, ACROSS, ACROSS>(db[chunk], now.dy.from(0, warp_col), now.u);
        }
        const u32 top = row + warp_row;
        store_within(du, own.du + (band * op.rows.room + top) * own.rank + first_rank, own.rank, end - top, rank);
    }
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const u32 top = first_col + chunk * TILE_COLS + warp_col;
        float* to = own.db + (blockIdx.y * own.cols + top) * own.rank + first_rank;
        store_within(db[chunk], to, own.rank, own.cols - top, rank);
    }
}
