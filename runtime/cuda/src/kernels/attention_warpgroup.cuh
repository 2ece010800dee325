// Attention's products by Hopper's `wgmma`. Four warps make 64 rows together, straight from swizzled tiles, and each is
// left with its 16 rows just as `mma` would leave them.

#define ENTRY(name) name##_wgmma

constexpr int TEAM_WARPS = 4;
template <int ROWS> using HeadTile = Tile<ROWS, WIDTH, true>;
static_assert(STRIPS == 1 && SLICES == 1);

// Tensor cores read shared memory by another path than the one that copies write it by.
INLINE void await_tiles() {
    await_copies();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// Of the tile's part from a row that is a multiple of 8 on. The swizzle is of addresses, so a step along a row is a sum.
template <int ROWS> INLINE u64 descriptor(HeadTile<ROWS> tile, u32 row, u32 col) {
    constexpr u64 SWIZZLE = 1, TO_NEXT_8_ROWS = 1024, TO_NEXT_PANEL = ROWS * 128;
    const u32 address = shared_address(tile.data) + col / 64 * TO_NEXT_PANEL + row * 128 + col % 64 * sizeof(T);
    return SWIZZLE << 62 | TO_NEXT_8_ROWS / 16 << 32 | TO_NEXT_PANEL / 16 << 16 | (address & 0x3ffff) / 16;
}

// Keeps the compiler from moving a use of the sums across a fence or a wait.
template <class S> INLINE void pin(S& sums) {
    sums.each([&](int strip, int place) { asm volatile("" : "+f"(sums(strip, place))::"memory"); });
}

#define SUMS_4(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3)
#define SUMS_32 SUMS_16(0), SUMS_16(4)
#define SUMS_64 SUMS_32, SUMS_16(8), SUMS_16(12)
#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
    "%24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
             "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TEXT(x) #x
#define WGMMA_IN(type, columns, count, rest, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." TEXT(type) "." TEXT(type) " {" NAMES_##count \
                 "}, " rest ";" \
                 : SUMS_##count \
                 : __VA_ARGS__ \
                 : "memory")
#define WGMMA(...) WGMMA_IN(ELEMENT, __VA_ARGS__)

// Both tiles' rows run along the depth. The first product of a sum does not read it.
template <int ADDS, int N> INLINE void wgmma(float (&d)[N][4], u64 left, u64 right) {
    if constexpr (N == 8) WGMMA(64, 32, "%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"(ADDS));
    else WGMMA(128, 64, "%64, %65, %66, 1, 1, 0, 0", "l"(left), "l"(right), "n"(ADDS));
}

// The right tile's rows run across the depth.
template <int N> INLINE void wgmma(float (&d)[N][4], const Words<4>& a, u64 right) {
#define LEFT "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3])
    if constexpr (N == 8) WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", LEFT, "l"(right));
    else WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", LEFT, "l"(right));
}

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// `sums` are zeros, and `row` is the warp's first.
template <class S, class Held, class Streamed> INLINE void begin_scores(S& sums, Held held, u32 row, Streamed streamed) {
    const u32 first = row / 64 * 64;
    pin(sums), open_products();
    wgmma<0>(sums.value[0], descriptor(held, first, 0), descriptor(streamed, 0, 0));
    UNROLL for (int depth = 16; depth < WIDTH; depth += 16)
        wgmma<1>(sums.value[0], descriptor(held, first, depth), descriptor(streamed, 0, depth));
    commit_products();
}

template <class S, int K, class Streamed> INLINE void begin_mix(S& sums, Sums<1, K>& weights, Streamed streamed, u32) {
    Words<4> left[K / 2];
    UNROLL for (int i = 0; i < 2 * K; i++) {
        const float* pair = weights.value[0][i / 2] + i % 2 * 2;
        left[i / 4].word[i % 4] = pack<T>(pair[0], pair[1]);
        asm volatile("" : "+r"(left[i / 4].word[i % 4])::"memory");
    }
    pin(sums), open_products();
    UNROLL for (int k = 0; k < K / 2; k++)
        wgmma(sums.value[0], left[k], descriptor(streamed, 16 * k, 0));
    commit_products();
}

template <class... S> INLINE void await_products(S&... sums) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    (pin(sums), ...);
}
