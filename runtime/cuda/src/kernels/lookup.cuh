// Decodes 4-bit weights by looking their bytes up with `prmt`, to the bits that `Quantized::decode` rounds to.

// Byte `i` of the result is the byte of `low` and `high` that nibble `i` of `selector` names.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

// The 16 values that one block's codes stand for: their low bytes, and their high bytes.
struct Lookup {
    u32 bytes[2][4];

    INLINE Lookup(const float* codebook, float scale) {
        UNROLL for (int i = 0; i < 4; i++) {
            const auto values = Vec<4>::load(codebook + 4 * i);
            const u32 first = pack<T>(__fmul_rn(values[0], scale), __fmul_rn(values[1], scale)),
                      second = pack<T>(__fmul_rn(values[2], scale), __fmul_rn(values[3], scale));
            bytes[0][i] = permute(first, second, 0x6420), bytes[1][i] = permute(first, second, 0x7531);
        }
    }

    // Eight weights. Three bits of a code pick within a half of the table, and the fourth picks the half.
    INLINE Words<4> decode(u32 codes) const {
        const u32 within = codes & 0x77777777, halves = codes >> 1 & 0x44444444 | 0x32103210;
        Words<4> weights;
        UNROLL for (int part = 0; part < 2; part++) {
            const auto four = [&](const u32(&table)[4]) {
                const u32 place = within >> 16 * part;
                return permute(permute(table[0], table[1], place), permute(table[2], table[3], place), halves >> 16 * part);
            };
            // The first weight of a byte is its high nibble.
            const u32 lows = four(bytes[0]), highs = four(bytes[1]);
            weights.word[2 * part] = permute(lows, highs, 0x4051);
            weights.word[2 * part + 1] = permute(lows, highs, 0x6273);
        }
        return weights;
    }
};
