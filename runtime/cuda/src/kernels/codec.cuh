// Reading 4-bit weights. `CODEBOOKS` and `SCALE_MAP` are generated from `ftc_reference::codec`.
// The format fixes every rounding, so each is spelt out: the compiler would fuse a product into a sum.

struct Quantized {
    // Null if the matrix is not quantized.
    const u8* codes;
    const void* scales;
    // Null unless the scales are doubly quantized.
    const float *nested, *mean;
    u32 block_bits, codebook;

    INLINE const float* table() const { return CODEBOOKS + 16 * codebook; }

    // One of a stack of matrices that have so many elements each.
    INLINE Quantized matrix(u32 index, u64 elements) const {
        const u64 blocks = (elements - 1 >> block_bits) + 1, skipped = index * ((blocks - 1) / NESTED_BLOCK + 2);
        const u32 scale_bytes = nested || codebook == MXFP4 ? 1 : sizeof(float);
        const u8* own_scales = static_cast<const u8*>(scales) + index * blocks * scale_bytes;
        return {codes + (index * blocks << block_bits - 1),
                own_scales,
                nested ? nested + skipped : nested,
                mean + skipped,
                block_bits,
                codebook};
    }

    // Apart from `scale_of`, so that a kernel can do other work while these loads are under way.
    struct StoredScale {
        u32 bits;
        float nested;
    };
    INLINE StoredScale stored_scale(u64 element) const {
        const u64 block = element >> block_bits;
        if (!nested && codebook != MXFP4) return {static_cast<const u32*>(scales)[block], 0};
        return {static_cast<const u8*>(scales)[block], nested ? nested[block / NESTED_BLOCK] : 0};
    }
    INLINE float scale_of(StoredScale stored) const {
        if (nested) return __fadd_rn(__fmul_rn(SCALE_MAP[stored.bits], stored.nested), *mean);
        return __uint_as_float(codebook == MXFP4 ? max(stored.bits << 23, 1u << 22) : stored.bits);
    }

    // Elements from a multiple of `W` on, which therefore share a scale. `values` is the table, or a copy of it.
    template <int W> INLINE Vec<W> decode(u64 element, const float* values) const {
        const u8* bytes = codes + element / 2;
        u32 word;
        if constexpr (W == 8) word = *reinterpret_cast<const u32*>(bytes);
        else if constexpr (W == 4) word = *reinterpret_cast<const u16*>(bytes);
        else word = *bytes << element % 2 * 4;
        const float factor = scale_of(stored_scale(element));
        return Vec<W>::of([&](int i) { return __fmul_rn(values[word >> 4 * (i ^ 1) & 15], factor); });
    }
};
