// Matrix products: `out = start + bias + scale · Σ terms`, with one pipeline running through all the terms.
//
// A block makes a TILE_M × TILE_N tile of one product, for one share of the depth. Its warps lie WARPS_N abreast.

constexpr int THREADS = 32 * WARPS;
constexpr int WARP_M = TILE_M / (WARPS / WARPS_N), WARP_N = TILE_N / WARPS_N;
// Floats from one row of the finished tile to the next, such that a half warp stores to 32 banks.
constexpr int FINISHED_PITCH = TILE_N + 8;
using WarpSums = Sums<WARP_M / 16, WARP_N / 8>;

enum Layout : u32 { NT, NN, TN };
enum Masked : u32 { NOTHING, LEFT, RIGHT, RESULT };

struct Factor {
    const T* data;
    u32 pitch;
};

struct Term {
    Factor left, right;
    // Takes the place of the right factor's data.
    Quantized coded;
    Rows depth;
    Dropout dropout;
    Layout layout;
    Masked masked;
};

// Share `s` of the depth goes to the `s`th matrix at `epilogue.out`. If there are several, `gemm_finish` adds them up.
struct Product {
    Epilogue epilogue;
    u32 first_term, end_term, shares;
};

struct Batch {
    Product products[MAX_PRODUCTS];
    Term terms[MAX_TERMS];
    u32 count;
};

// Walks a block's share of each term's depth, a tile at a time.
struct Cursor {
    u32 term, depth, end;

    INLINE void enter(const Product& product, const Term* terms, u32 share) {
        ROLLED for (; term < product.end_term; term++) {
            if (SCALES > 0 && terms[term].coded.codes) continue;
            const u32 live = terms[term].depth.live(), tiles = (live + TILE_K - 1) / TILE_K;
            const u32 each = (tiles + product.shares - 1) / product.shares * TILE_K;
            depth = share * each, end = min(depth + each, live);
            if (depth < end) return;
        }
    }
    INLINE void advance(const Product& product, const Term* terms, u32 share) {
        depth += TILE_K;
        if (depth >= end) term++, enter(product, terms, share);
    }
};

// One factor's side of a block: `OUTER` rows or columns of the result from `first` on, of which `limit` exist in all.
template <int OUTER> struct Side {
    using Along = Tile<OUTER, TILE_K>;
    using Across = Tile<TILE_K, OUTER>;
    static constexpr int SIZE = Along::SIZE > Across::SIZE ? Along::SIZE : Across::SIZE;
    u32 first, limit;

    // Calls `body(tile, row, col, rows, cols)` with the corner of the cursor's tile in the stored matrix, and what lies
    // beyond.
    template <class F> INLINE void with_tile(bool across, T* stage, Cursor at, F body) const {
        if (across) body(Across{stage}, at.depth, first, at.end - at.depth, limit - first);
        else body(Along{stage}, first, at.depth, limit - first, at.end - at.depth);
    }

    INLINE void fetch(bool across, T* stage, Cursor at, Factor factor) const {
        with_tile(across, stage, at, [&](auto tile, u32 row, u32 col, u32 rows, u32 cols) {
            tile.template fetch<THREADS>(factor.data + u64(row) * factor.pitch + col, factor.pitch, rows, cols);
        });
    }

    INLINE void decode(bool across, T* stage, Cursor at, const Quantized& coded, u32 pitch) const {
        with_tile(across, stage, at, [&](auto tile, u32 first_row, u32 first_col, u32 rows, u32 cols) {
            const auto element = [&](u32 row, u32 col) { return u64(first_row + row) * pitch + first_col + col; };
            if (pitch % VECTOR != 0) {
                return tile.template fill<THREADS>(rows, cols, [&](u32 row, u32 col) {
                    return narrow<T>(coded.decode<1>(element(row, col), coded.table())[0]);
                });
            }
            tile.template own_pieces<THREADS>([&](u32 row, u32 col) {
                const bool inside = row < rows && col < cols;
                (inside ? coded.decode<VECTOR>(element(row, col), coded.table()) : Vec<VECTOR>{})
                    .store(tile.at(row, col));
            });
        });
    }

    // A thread masks the pieces that it fetched, so each element is hashed once and no further barrier is needed.
    INLINE void mask(bool across, T* stage, Cursor at, Dropout dropout) const {
        with_tile(across, stage, at, [&](auto tile, u32 first_row, u32 first_col, u32 rows, u32 cols) {
            tile.template own_pieces<THREADS>([&](u32 row, u32 col) {
                if (row >= rows || col >= cols) return;
                const u32 seed = dropout.seed(first_row + row);
                const auto x = Vec<VECTOR>::load(tile.at(row, col));
                x.of([&](int i) { return dropout.apply(seed, first_col + col + i, x[i]); }).store(tile.at(row, col));
            });
        });
    }
};

struct Block {
    using Left = Side<TILE_M>;
    using Right = Side<TILE_N>;
    static constexpr int STAGE_SIZE = Left::SIZE + Right::SIZE;
    static_assert(STAGES * STAGE_SIZE * sizeof(T) <= SHARED_BYTES && TILE_M * FINISHED_PITCH * 4 <= SHARED_BYTES);
    Left left;
    Right right;

    static INLINE u32 warp_row(u32 warp = threadIdx.x / 32) { return warp / WARPS_N * WARP_M; }
    static INLINE u32 warp_col(u32 warp = threadIdx.x / 32) { return warp % WARPS_N * WARP_N; }
    static INLINE T* stage(u32 turn) { return reinterpret_cast<T*>(shared_memory) + turn % STAGES * STAGE_SIZE; }

    INLINE void fetch(const Term& term, T* stage, Cursor at) const {
        left.fetch(term.layout == TN, stage, at, term.left);
        if (SCALES == 0 && term.coded.codes)
            right.decode(term.layout != NT, stage + Left::SIZE, at, term.coded, term.right.pitch);
        else right.fetch(term.layout != NT, stage + Left::SIZE, at, term.right);
    }

    // A masked result is made apart from the other terms' sums, in pieces of 16 × 16, which registers have room for.
    INLINE void add_masked(WarpSums& sums, const Dropout& dropout, Left::Along a, Right::Across b) const {
        // `warp` keeps all that follows from it inside the loop over the depth, where it holds no register for long.
        const u32 own = warp(), top = left.first + warp_row(own), edge = right.first + warp_col(own);
        UNROLL for (int row = 0; row < WARP_M; row += 16) {
            const auto mask = [&](int strip) {
                return WarpSums::kept(dropout, dropout.seed(min(top + row + sums.row(strip), left.limit - 1)), edge);
            };
            const u32 kept[2] = {mask(0), mask(1)};
            UNROLL for (int col = 0; col < WARP_N; col += 16) {
                Sums<1, 2> piece = {};
                multiply<TILE_K, ALONG, ACROSS>(piece, a.from(row, 0), b.from(0, col));
                piece.each([&](int strip, int place) {
                    if (kept[strip] >> (col / 4 + place) & 1)
                        sums(row / 8 + strip, col / 4 + place) += dropout.scale * piece(strip, place);
                });
            }
        }
    }

    INLINE void add(WarpSums& sums, const Term& term, T* stage) const {
        const auto a = Left::Along{stage}.from(warp_row(), 0);
        const auto b = Right::Across{stage + Left::SIZE}.from(0, warp_col());
        if (term.layout == NT)
            multiply<TILE_K, ALONG, ALONG>(sums, a, Right::Along{stage + Left::SIZE}.from(warp_col(), 0));
        else if (term.layout == TN) multiply<TILE_K, ACROSS, ACROSS>(sums, Left::Across{stage}.from(0, warp_row()), b);
        else if (term.masked == RESULT) add_masked(sums, term.dropout, a, b);
        else multiply<TILE_K, ALONG, ACROSS>(sums, a, b);
    }

    // Fetches run STAGES - 1 tiles ahead of the arithmetic.
    INLINE void accumulate(WarpSums& sums, const Product& product, const Term* terms, u32 share) const {
        Cursor ahead = {product.first_term};
        ahead.enter(product, terms, share);
        Cursor now = ahead;
        ROLLED for (u32 turn = 0; now.term < product.end_term; turn++) {
            const Term& term = terms[now.term];
            const bool primed = turn >= STAGES - 1;
            if (primed) {
                await_copies<STAGES - 2>();
                if (term.masked == LEFT) left.mask(term.layout == TN, stage(turn + 1), now, term.dropout);
                if (term.masked == RIGHT) right.mask(true, stage(turn + 1) + Left::SIZE, now, term.dropout);
                __syncthreads();
            }
            if (ahead.term < product.end_term) {
                fetch(terms[ahead.term], stage(turn), ahead);
                ahead.advance(product, terms, share);
            }
            commit_copies();
            if (primed) {
                add(sums, term, stage(turn + 1));
                now.advance(product, terms, share);
            }
        }
    }

    // The tile goes through shared memory, so that the start is read and the result written in whole lines.
    INLINE void finish(WarpSums& sums, const Epilogue& epilogue, u32 share) const {
        float* finished = reinterpret_cast<float*>(shared_memory);
        __syncthreads();
        sums.store(finished + warp_row() * FINISHED_PITCH + warp_col(), FINISHED_PITCH);
        __syncthreads();
        by_width(epilogue.cols | epilogue.pitch, [&](auto zeros) {
            using V = decltype(zeros);
            constexpr int PER_ROW = TILE_N / V::WIDTH, STRIDE = THREADS / PER_ROW;
            // Starts are loaded in batches, since a store to what may be the same memory would hold up the next load.
            constexpr int BATCH = V::WIDTH == 1 ? 1 : TILE_M / STRIDE < 8 ? TILE_M / STRIDE : 8;
            const u32 own_col = threadIdx.x % PER_ROW * V::WIDTH, col = right.first + own_col;
            if (col >= epilogue.cols) return;
            const V biases = epilogue.bias ? V::load(epilogue.bias + col) : zeros;
            const u64 corner = (u64(share) * epilogue.rows.room + left.first) * epilogue.pitch + col;
            const u32 live = max(left.limit, left.first) - left.first,
                      room = min(epilogue.rows.room - left.first, TILE_M);
            ROLLED for (u32 first = threadIdx.x / PER_ROW; first < room; first += BATCH * STRIDE) {
                V starts[BATCH];
                UNROLL for (int i = 0; i < BATCH; i++) {
                    const u32 row = first + i * STRIDE;
                    starts[i] = row < live ? epilogue.load_start<V>(corner + u64(row) * epilogue.pitch) : zeros;
                }
                UNROLL for (int i = 0; i < BATCH; i++) {
                    const u32 row = first + i * STRIDE;
                    const V result =
                        epilogue.result(V::load(finished + row * FINISHED_PITCH + own_col), starts[i], biases);
                    if (row < room) epilogue.store(corner + u64(row) * epilogue.pitch, row < live ? result : zeros);
                }
            }
        });
    }
};

// A module whose SCALES is not 0 leaves the 4-bit terms to `coded.cu`.
template <int> INLINE void add_coded(const Block& block, WarpSums& sums, const Term& term);

// `grouped.cu` calls this too, with a product and terms of its own making.
template <int CODED = SCALES> INLINE void make_tile(const Product& product, const Term* terms, u32 tile, u32 share) {
    // Tiles are taken down a band of rows before along it, so that those under way share their factors in the cache.
    constexpr u32 BAND = 8;
    const Epilogue& epilogue = product.epilogue;
    const u32 down = (epilogue.rows.room + TILE_M - 1) / TILE_M, along = (epilogue.cols + TILE_N - 1) / TILE_N;
    if (tile >= down * along || share >= product.shares) return;
    const u32 top = tile / (BAND * along) * BAND, height = min(down - top, BAND), within = tile - top * along;
    const Block block = {{(top + within % height) * TILE_M, epilogue.rows.live()},
                         {within / height * TILE_N, epilogue.cols}};
    WarpSums sums = {};
    if (block.left.first < block.left.limit) {
        if constexpr (CODED > 0) {
            ROLLED for (u32 term = product.first_term; term < product.end_term; term++) {
                if (terms[term].coded.codes) add_coded<CODED>(block, sums, terms[term]);
            }
        }
        block.accumulate(sums, product, terms, share);
    }
    block.finish(sums, epilogue, share);
}

#ifdef GEMM
// Neighbouring blocks take the same tile of sibling products, so a factor that those share is read from memory once.
KERNEL(THREADS, BLOCKS) GEMM(const __grid_constant__ Batch batch) {
    make_tile(batch.products[blockIdx.x % batch.count], batch.terms, blockIdx.x / batch.count, blockIdx.y);
}
#endif
