// Attention's products by `mma`, which each warp makes by itself.

#define ENTRY(name) name

// The warps that must all make a product, or none.
constexpr int TEAM_WARPS = 1;
template <int ROWS> using HeadTile = Tile<ROWS, WIDTH>;

INLINE void await_tiles() {
    await_copies();
    __syncthreads();
}

// Adds the products of the warp's rows of `held` with all those of `streamed`.
template <class S, class Held, class Streamed> INLINE void begin_scores(S& sums, Held held, u32 row, Streamed streamed) {
    multiply<WIDTH, ALONG, ALONG>(sums, held.from(row, 0), streamed);
}

template <class S, class W, class Streamed> INLINE void begin_mix(S& sums, W& weights, Streamed streamed, u32 channel) {
    multiply_held(sums, weights, streamed.from(0, channel));
}

template <class... S> INLINE void await_products(S&...) {}
