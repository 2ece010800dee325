// Decoding and encoding whole 4-bit tensors, and making block matrices of them.

// A thread reads only 4 bytes for a vector, so it takes several at once, to have enough loads under way.
KERNEL(SWEEP_THREADS) dequantize(u64 length, Quantized weight, T* out) {
    __shared__ float table[16];
    weight = weight.matrix(blockIdx.y, length), out += blockIdx.y * length;
    if (threadIdx.x < 16) table[threadIdx.x] = weight.table()[threadIdx.x];
    __syncthreads();
    by_width(length, [&](auto zeros) {
        constexpr int W = zeros.WIDTH, STRIDE = SWEEP_THREADS * W;
        const u64 first = u64(blockIdx.x) * DECODE_BATCH * STRIDE + threadIdx.x * W;
        decltype(zeros) values[DECODE_BATCH];
        UNROLL for (int i = 0; i < DECODE_BATCH; i++)
            values[i] = weight.decode<W>(min(first + i * STRIDE, length - W), table);
        UNROLL for (int i = 0; i < DECODE_BATCH; i++) {
            if (first + i * STRIDE < length) values[i].store(out + first + i * STRIDE);
        }
    });
}

// It is 4-bit, or dense, or else zeros. Its columns are whole vectors.
struct Submatrix {
    Quantized coded;
    const T* dense;
    T* out;
    u32 rows, cols;
    // The blocks that the earlier ones have.
    u32 first_block;
};

struct Submatrices {
    Submatrix all[MAX_SUBMATRICES];
    u32 count, pitch;
};

KERNEL(SWEEP_THREADS) assemble(const __grid_constant__ Submatrices op) {
    __shared__ float table[16];
    u32 number = 0;
    while (number + 1 < op.count && op.all[number + 1].first_block <= blockIdx.x) number++;
    const Submatrix& own = op.all[number];
    if (threadIdx.x < 16) table[threadIdx.x] = own.coded.table()[threadIdx.x];
    __syncthreads();
    const u32 per_row = own.cols / VECTOR, vectors = own.rows * per_row;
    const u32 first = (blockIdx.x - own.first_block) * DECODE_BATCH * SWEEP_THREADS + threadIdx.x;
    const auto element = [&](int i) { return u64(min(first + i * SWEEP_THREADS, vectors - 1)) * VECTOR; };
    Vec<VECTOR> values[DECODE_BATCH] = {};
    if (own.coded.codes) {
        UNROLL for (int i = 0; i < DECODE_BATCH; i++)
            values[i] = own.coded.decode<VECTOR>(element(i), table);
    } else if (own.dense) {
        UNROLL for (int i = 0; i < DECODE_BATCH; i++)
            values[i] = Vec<VECTOR>::load(own.dense + element(i));
    }
    UNROLL for (int i = 0; i < DECODE_BATCH; i++) {
        const u32 vector = first + i * SWEEP_THREADS;
        if (vector < vectors) values[i].store(own.out + u64(vector / per_row) * op.pitch + vector % per_row * VECTOR);
    }
}

// The codes in the order of their values, and the midpoints between those. A tie takes the lower value.
struct Ladder {
    u32 codes[16];
    float midpoints[15];

    INLINE u32 code(float share) const {
        u32 code = codes[0];
        UNROLL for (int i = 0; i < 15; i++)
            code = share > midpoints[i] ? codes[i + 1] : code;
        return code;
    }
};

// `ftc_reference::codec::quantize`, bit for bit. A warp takes a block of weights.
KERNEL(SWEEP_THREADS) quantize(u64 length, u32 block, Ladder ladder, const T* values, u8* codes, float* absmax) {
    constexpr float LEAST_SCALE = 1e-38f;
    const u64 index = u64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32, first = index * block;
    if (first >= length) return;
    const u32 count = u32(min(length - first, u64(block)));
    const bool whole = count == block;
    values += first, codes += first / 2;

    // Magnitudes order as their bits do, and the integer maximum keeps a NaN.
    u32 largest = whole ? 0 : __float_as_uint(LEAST_SCALE);
    for (u32 i = lane(); i < count; i += 32) largest = max(largest, __float_as_uint(widen(values[i])) & 0x7fffffff);
    const float scale = __uint_as_float(reduce_lanes<32>(largest, Larger()));
    if (lane() == 0) absmax[index] = scale;

    const float inverse = __fdiv_rn(1, scale > LEAST_SCALE ? scale : LEAST_SCALE);
    const auto code = [&](u32 i) {
        const float value = i < count ? widen(values[i]) : 0;
        return ladder.code(whole ? __fmul_rn(value, inverse) : __fdiv_rn(value, scale));
    };
    ROLLED for (u32 i = 2 * lane(); i < count; i += 64)
        codes[i / 2] = u8(code(i) << 4 | code(i + 1));
}
