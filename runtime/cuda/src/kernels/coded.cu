// A term with 4-bit weights, in a pipeline of its own: while one tile is multiplied, the next has been decoded, and the
// codes of the one after that are on their way to registers. A thread decodes one run of RUN weights in each tile.

using CodedLeft = Tile<TILE_M, RUN>;
using CodedAlong = Tile<TILE_N, RUN>;
using CodedAcross = Tile<RUN, TILE_N>;
static_assert(THREADS == TILE_N && CodedAcross::SIZE <= CodedLeft::SIZE && 4 * CodedLeft::SIZE * sizeof(T) <= SHARED_BYTES);

struct Run {
    Words<4> codes[2];
    Quantized::StoredScale scales[SCALES];

    INLINE void load(const Quantized& weight, u64 element) {
        UNROLL for (int i = 0; i < 2; i++)
            codes[i] = reinterpret_cast<const Words<4>*>(weight.codes + element / 2)[i];
        UNROLL for (int i = 0; i < SCALES; i++)
            scales[i] = weight.stored_scale(element + i * RUN / SCALES);
    }

    INLINE void decode(const Quantized& weight, const float* codebook, T* to) const {
        constexpr int WORDS = RUN / 8 / SCALES;
        UNROLL for (int block = 0; block < SCALES; block++) {
            const Lookup lookup(codebook, weight.scale_of(scales[block]));
            UNROLL for (int i = block * WORDS; i < (block + 1) * WORDS; i++)
                reinterpret_cast<Words<4>*>(to)[i] = lookup.decode(codes[i / 4].word[i % 4]);
        }
    }
};

// The weight's rows and columns are multiples of RUN.
template <int> INLINE void add_coded(const Block& block, WarpSums& sums, const Term& term) {
    __shared__ alignas(16) float codebook[16];
    const auto tile = [](u32 number) { return reinterpret_cast<T*>(shared_memory) + number * CodedLeft::SIZE; };
    const bool across = term.layout == NN;
    const u32 tiles = term.depth.room / RUN, pitch = term.right.pitch;
    const u32 row = across ? threadIdx.x % RUN : threadIdx.x, col = across ? threadIdx.x / RUN * RUN : 0;
    // Beyond the last column of the result, a thread repeats that. Nothing of it is stored.
    const u64 first = across ? u64(row) * pitch + min(block.right.first + col, block.right.limit - RUN)
                             : u64(min(block.right.first + row, block.right.limit - 1)) * pitch;
    const u32 step = across ? RUN * pitch : RUN, place = row * (across ? CodedAcross::PITCH : CodedAlong::PITCH) + col;
    const T* left = term.left.data + u64(block.left.first) * term.left.pitch;

    if (threadIdx.x < 16) codebook[threadIdx.x] = term.coded.table()[threadIdx.x];
    Run run;
    run.load(term.coded, first);
    ROLLED for (u32 turn = 0; turn <= tiles; turn++) {
        await_copies();
        __syncthreads();
        if (turn < tiles) {
            const u32 rows = block.left.limit - block.left.first;
            CodedLeft{tile(turn % 2)}.fetch<THREADS>(left + turn * RUN, term.left.pitch, rows, RUN);
            commit_copies();
            run.decode(term.coded, codebook, tile(2 + turn % 2) + place);
            run.load(term.coded, first + u64(min(turn + 1, tiles - 1)) * step);
        }
        if (turn == 0) continue;
        const auto a = CodedLeft{tile(1 - turn % 2)}.from(block.warp_row(), 0);
        T* b = tile(3 - turn % 2);
        if (across) multiply<RUN, ALONG, ACROSS>(sums, a, CodedAcross{b}.from(0, block.warp_col()));
        else multiply<RUN, ALONG, ALONG>(sums, a, CodedAlong{b}.from(block.warp_col(), 0));
    }
    __syncthreads();
}
