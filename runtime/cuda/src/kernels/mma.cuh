// Tiles in shared memory and a warp's products of them: on tensor cores for 16-bit types, by true FMAs for f32.

// A swizzle is of addresses, and repeats every 1,024 bytes.
#ifdef SWIZZLES
extern __shared__ __align__(1024) u8 shared_memory[];
#else
extern __shared__ __align__(16) u8 shared_memory[];
#endif

// The shuffle shows the compiler that the lanes agree, so that what follows from it needs no check for divergence.
INLINE u32 warp() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE void copy_async(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from))
                 : "memory");
}
// Copies `bytes` bytes, and fills the rest of the 16 with zeros.
INLINE void copy_async(void* to, const void* from, u32 bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but the thread's latest `PENDING` commits.
template <int PENDING = 0> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Rows are 16 bytes longer than their contents. So 8 of them start in 8 different groups of banks, as `ldmatrix` wants,
// and a fragment's address is a constant away from the last one's, which a swizzle would spend registers on.
//
// `wgmma` takes no padding. A swizzled tile is panels of 64 columns, whose 16-byte pieces are permuted within each row.
template <int ROWS, int COLS, bool SWIZZLED = false> struct Tile {
    static constexpr int PITCH = SWIZZLED ? 64 : COLS + VECTOR, SIZE = ROWS * (SWIZZLED ? COLS : PITCH);
    T* data;

    INLINE T* at(u32 row, u32 col) const {
        if constexpr (SWIZZLED) return data + (col / 64 * ROWS + row) * PITCH + (col % 64 ^ row % 8 * 8);
        else return data + row * PITCH + col;
    }
    INLINE Tile from(u32 row, u32 col) const {
        static_assert(!SWIZZLED);
        return {at(row, col)};
    }

    // A thread owns one 16-byte piece in every `THREADS / PER_ROW`th row.
    static constexpr int PER_ROW = COLS / VECTOR;
    static INLINE u32 own_row() { return threadIdx.x / PER_ROW; }
    static INLINE u32 own_col() { return threadIdx.x % PER_ROW * VECTOR; }

    template <int THREADS, class F> static INLINE void own_pieces(F body) {
        static_assert(THREADS % PER_ROW == 0);
        ROLLED for (u32 row = own_row(); row < ROWS; row += THREADS / PER_ROW)
            body(row, own_col());
    }

    // Fills the tile with `element(row, col)`, and with zeros beyond `rows` and `cols`: the path for unaligned data.
    template <int THREADS, class F> INLINE void fill(u32 rows, u32 cols, F element) const {
        own_pieces<THREADS>([&](u32 row, u32 col) {
            Vec<VECTOR>{}.store(at(row, col));
            if (row < rows) {
                ROLLED for (u32 end = min(col + VECTOR, cols); col < end; col++)
                    *at(row, col) = element(row, col);
            }
        });
    }

    // Begins to fill the tile from a matrix that has `rows` and `cols` left at `source`, and with zeros beyond those.
    template <int THREADS> INLINE void fetch(const T* source, u32 pitch, u32 rows, u32 cols) const {
        if ((reinterpret_cast<u64>(source) | pitch * sizeof(T)) % 16 != 0) {
            fill<THREADS>(rows, cols, [&](u32 row, u32 col) { return source[u64(row) * pitch + col]; });
        } else if (rows < ROWS || cols < COLS) {
            const u32 bytes = min(max(cols, own_col()) - own_col(), VECTOR) * sizeof(T);
            own_pieces<THREADS>([&](u32 row, u32 col) {
                copy_async(at(row, col), source + u64(row) * pitch + col, row < rows ? bytes : 0);
            });
        } else {
            // A copy that may be cut short takes several times the instructions, so whole tiles have a path of their
            // own.
            constexpr int STRIDE = THREADS / PER_ROW;
            static_assert(!SWIZZLED || STRIDE % 8 == 0);
            source += u64(own_row()) * pitch + own_col();
            UNROLL for (int row = 0; row < ROWS; row += STRIDE, source += u64(STRIDE) * pitch) {
                if (ROWS % STRIDE == 0 || row + own_row() < ROWS)
                    copy_async(at(own_row(), own_col()) + row * PITCH, source);
            }
        }
    }
};

// A warp's `16·M × 8·N` matrix of f32 sums, held as `mma` leaves it: of each 16 × 8 piece, a thread has two neighbours
// in two rows that are 8 apart. The four lanes of a quad share rows.
template <int M, int N> struct Sums {
    float value[M][N][4];

    // The row of a thread's `strip`th row, of which it has `2·M`.
    static INLINE u32 row(int strip) { return 8 * strip + lane() / 4; }
    // The column of a thread's `place`th value in a row, of which it has `2·N`.
    static INLINE u32 col(int place) { return place / 2 * 8 + lane() % 4 * 2 + place % 2; }
    INLINE float& operator()(int strip, int place) { return value[strip / 2][place / 2][strip % 2 * 2 + place % 2]; }

    template <class F> static INLINE void each(F body) {
        UNROLL for (int strip = 0; strip < 2 * M; strip++) {
            UNROLL for (int place = 0; place < 2 * N; place++)
                body(strip, place);
        }
    }

    // A bit for each of a thread's places in a row, set where dropout keeps it. Column 0 is channel `first`.
    // Unrolled all the way, the hashes would take more registers than the sums leave.
    static INLINE u32 kept(const Dropout& dropout, u32 seed, u32 first) {
        static_assert(2 * N <= 32);
        u32 bits = 0;
#pragma unroll 4
        for (u32 place = 0; place < 2 * N; place++) bits |= dropout.keeps(seed, first + col(place)) << place;
        return bits;
    }

    template <class U> INLINE void store(U* to, u32 pitch) {
        each([&](int strip, int place) {
            if (place % 2 == 0)
                Vec<2>{(*this)(strip, place), (*this)(strip, place + 1)}.store(to + row(strip) * pitch + col(place));
        });
    }
};

// How a factor's tile lies: its rows run along the depth of the product, or across it.
enum Lie { ALONG, ACROSS };

// Four 8 × 8 matrices, each from the 8 rows that 8 lanes point at.
template <Lie LIE> INLINE Words<4> load_matrices(const T* row) {
    Words<4> m;
    if constexpr (LIE == ALONG) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
    return m;
}

// 16 rows of the left factor, or 16 columns of the right one, from `outer` on, 16 deep from `depth` on.
// `mma` takes the left one's quarters with the outer half changing first, and the right one's with the depth first.
template <Lie LIE, bool LEFT, class Factor> INLINE Words<4> load_fragment(Factor tile, int outer, int depth) {
    const u32 first = lane() & 8, second = (lane() & 16) / 2;
    const u32 outer_half = LEFT ? first : second, depth_half = LEFT ? second : first;
    if constexpr (LIE == ALONG)
        return load_matrices<LIE>(tile.from(outer_half + lane() % 8, depth_half).at(outer, depth));
    else return load_matrices<LIE>(tile.from(depth_half + lane() % 8, outer_half).at(depth, outer));
}

INLINE void mma(float (&sum)[4], const Words<4>& a, u32 b0, u32 b1) {
#define MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
    if constexpr (same<T, bf16>) MMA("bf16");
    else MMA("f16");
}

// Adds a slice of the product that is 16 deep.
template <Lie LIE, int M, int N, class Right>
INLINE void add_slice(Sums<M, N>& sums, const Words<4> (&left)[M], Right right, int depth) {
    UNROLL for (int n = 0; n < N; n += 2) {
        const Words<4> b = load_fragment<LIE, false>(right, 8 * n, depth);
        UNROLL for (int m = 0; m < M; m++) {
            mma(sums.value[m][n], left[m], b.word[0], b.word[1]);
            mma(sums.value[m][n + 1], left[m], b.word[2], b.word[3]);
        }
    }
}

// `W` values of an f32 factor, along the depth.
template <Lie LIE, int W, class Factor> INLINE Vec<W> load_run(Factor tile, u32 outer, u32 depth) {
    if constexpr (LIE == ALONG) return Vec<W>::load(tile.at(outer, depth));
    else return Vec<W>::of([&](int i) { return widen(*tile.at(depth + i, outer)); });
}

// Adds a slice of an f32 product that is `W` deep.
template <Lie LIE, int M, int N, int W, class Right>
INLINE void add_slice(Sums<M, N>& sums, const Vec<W> (&left)[2 * M], Right right, u32 depth) {
    UNROLL for (int place = 0; place < 2 * N; place++) {
        const Vec<W> b = load_run<LIE, W>(right, sums.col(place), depth);
        UNROLL for (int strip = 0; strip < 2 * M; strip++) {
            UNROLL for (int i = 0; i < W; i++)
                sums(strip, place) += left[strip][i] * b[i];
        }
    }
}

// `sums += left · right`, from the corners of two tiles.
template <int DEPTH, Lie LEFT, Lie RIGHT, int M, int N, class Left, class Right>
INLINE void multiply(Sums<M, N>& sums, Left left, Right right) {
    if constexpr (same<T, float>) {
        ROLLED for (u32 depth = 0; depth < DEPTH; depth += 4) {
            Vec<4> a[2 * M];
            UNROLL for (int strip = 0; strip < 2 * M; strip++)
                a[strip] = load_run<LEFT, 4>(left, sums.row(strip), depth);
            add_slice<RIGHT>(sums, a, right, depth);
        }
    } else {
        UNROLL for (int depth = 0; depth < DEPTH; depth += 16) {
            Words<4> a[M];
            UNROLL for (int m = 0; m < M; m++)
                a[m] = load_fragment<LEFT, true>(left, 16 * m, depth);
            add_slice<RIGHT>(sums, a, right, depth);
        }
    }
}

// `sums += left · right`, where `left` is an earlier product, rounded to `T`. It never leaves the registers.
template <int M, int N, int K, class Right> INLINE void multiply_held(Sums<M, N>& sums, Sums<M, K>& left, Right right) {
    if constexpr (same<T, float>) {
        UNROLL for (int k = 0; k < K; k++) {
            ROLLED for (u32 holder = 0; holder < 4; holder++) {
                Vec<2> a[2 * M];
                UNROLL for (int strip = 0; strip < 2 * M; strip++) {
                    a[strip] =
                        Vec<2>::of([&](int i) { return __shfl_sync(WHOLE_WARP, left(strip, 2 * k + i), holder, 4); });
                }
                add_slice<ACROSS>(sums, a, right, 8 * k + 2 * holder);
            }
        }
    } else {
        UNROLL for (int k = 0; k < K; k += 2) {
            Words<4> a[M];
            UNROLL for (int i = 0; i < 4 * M; i++) {
                const float* pair = left.value[i / 4][k + i / 2 % 2] + i % 2 * 2;
                a[i / 4].word[i % 4] = pack<T>(pair[0], pair[1]);
            }
            add_slice<ACROSS>(sums, a, right, 8 * k);
        }
    }
}
