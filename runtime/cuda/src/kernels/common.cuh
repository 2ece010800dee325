// What every kernel builds on. `T` is the module's float type; arithmetic is f32 whatever it is.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
struct bf16 {
    u16 bits;
};
struct f16 {
    u16 bits;
};
using T = ELEMENT;

#define INLINE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// Elements in a 16-byte access.
constexpr int VECTOR = 16 / sizeof(T);
constexpr u32 WHOLE_WARP = 0xffffffff;
constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

// `DeviceScalars` in step.rs.
struct Scalars {
    u64 step;
    u32 tokens, scored;
    float loss_weight, learning_rate, gradient_scale;
    u32 shard, bad_index;

    INLINE void refuse_index() { atomicOr(&bad_index, 1u); }
};

// `room` rows of a tensor, from its row `first` on. Rows beyond the pass's count are never read, and are written as 0.
struct Rows {
    // Null if all the rows are live.
    const u32* count;
    u32 first, room;
    // The rows for each one that is counted.
    u32 each;

    INLINE u32 live() const { return count ? min(max(*count * each, first) - first, room) : room; }
};

// The rows that a token's attention skips, between a shared prompt or prefix and the rest of its own record.
struct alignas(8) Gap {
    u32 first, end;

    INLINE u32 size() const { return max(end, first) - first; }
    INLINE bool hides(u32 row) const { return first <= row && row < end; }
    INLINE bool hides(u32 row, u32 count) const { return first <= row && row + count <= end; }
};

// The tokens of a pass that belong to one slot of a cache. They are neighbours.
struct SlotTokens {
    u32 first = 0, end = 0;

    INLINE SlotTokens(const u32* slots, u32 live, u32 slot, u32 count, Scalars* scalars) {
        ROLLED for (u32 token = 0; token < live; token++) {
            if (slots[token] >= count) scalars->refuse_index();
            if (slots[token] == slot) first = end == 0 ? token : first, end = token + 1;
        }
    }
};

// A matrix that may be some columns of a wider one. Each row is then followed by a gap.
template <class U> struct Strided {
    U* data;
    u32 gap;

    // `element` counts as if there were no gaps.
    INLINE U* at(u64 element, u32 row) const { return data + element + u64(row) * gap; }
};

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Two values, rounded to nearest even, as neighbours in memory.
template <class U> INLINE u32 pack(float first, float second) {
    u32 pair;
    if constexpr (same<U, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <class U> INLINE U narrow(float x) {
    if constexpr (same<U, float>) return x;
    else return U{u16(pack<U>(x, 0))};
}

template <int N> struct alignas(N < 4 ? 4 * N : 16) Words {
    u32 word[N];
};

// Neighbouring elements of a row. In memory they are aligned to their size, or to 16 bytes if that is less.
template <int W> struct Vec {
    static constexpr int WIDTH = W;
    float value[W];

    INLINE float& operator[](int i) { return value[i]; }
    INLINE float operator[](int i) const { return value[i]; }

    template <class F> static INLINE Vec of(F element) {
        Vec result;
        UNROLL for (int i = 0; i < W; i++)
            result[i] = element(i);
        return result;
    }

    template <class U> static INLINE Vec load(const U* from) {
        if constexpr (W == 1) {
            return {widen(*from)};
        } else {
            const auto words = *reinterpret_cast<const Words<W * sizeof(U) / 4>*>(from);
            return of([&](int i) {
                if constexpr (same<U, float>) return __uint_as_float(words.word[i]);
                else if constexpr (same<U, f16>) return widen(f16{u16(words.word[i / 2] >> i % 2 * 16)});
                else return __uint_as_float(i % 2 ? words.word[i / 2] & 0xffff0000 : words.word[i / 2] << 16);
            });
        }
    }

    template <class U> INLINE void store(U* to) const {
        if constexpr (W == 1) {
            *to = narrow<U>(value[0]);
        } else {
            constexpr int COUNT = W * sizeof(U) / 4;
            Words<COUNT> words;
            UNROLL for (int i = 0; i < COUNT; i++) {
                if constexpr (same<U, float>) words.word[i] = __float_as_uint(value[i]);
                else words.word[i] = pack<U>(value[2 * i], value[2 * i + 1]);
            }
            *reinterpret_cast<Words<COUNT>*>(to) = words;
        }
    }
};

// Calls `body` with a vector of zeros: a wide one if that divides `length`, else a single element.
template <int W = VECTOR, class F> INLINE void by_width(u64 length, F body) {
    if (length % W == 0) body(Vec<W>{});
    else body(Vec<1>{});
}

// Shares `length` elements among the grid's threads, and calls `body(zeros, offset)` for each vector.
template <class V, class F> INLINE void across_grid(u64 length, V zeros, F body) {
    const u64 stride = u64(gridDim.x) * blockDim.x * V::WIDTH;
    ROLLED for (u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * V::WIDTH; at < length; at += stride)
        body(zeros, at);
}

// Shares a row among the block's threads, and calls `body(zeros, column)` for each vector.
template <class F> INLINE void across_block(u32 cols, F body) {
    by_width(cols, [&](auto zeros) {
        constexpr int W = zeros.WIDTH, UNROLLED = W == 1 ? 1 : 4;
#pragma unroll UNROLLED
        for (u32 col = threadIdx.x * W; col < cols; col += blockDim.x * W) body(zeros, col);
    });
}

INLINE void clear_row(T* row, u32 cols) {
    across_block(cols, [&](auto zeros, u32 col) { zeros.store(row + col); });
}

INLINE u32 lane() { return threadIdx.x % 32; }

// Within 2 units in the last place.
INLINE float power_of_2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}
INLINE float exponential(float x) { return power_of_2(x * LOG2_E); }

// Makes a score `s` into `limit · tanh(s / limit)`. A limit of 0 stands for no cap.
struct Cap {
    float limit, inverse;

    // Near 0 it is a series, since `1 - e^-2|x|` has lost its digits there.
    INLINE float bend(float score) const {
        const float x = score * inverse, square = x * x, small = power_of_2(fabsf(x) * (-2 * LOG2_E));
        const float series =
            1 + square * (-1 / 3.f + square * (2 / 15.f + square * (-17 / 315.f + square * (62 / 2835.f))));
        return fabsf(x) < 0.25f ? score * series : copysignf(limit, x) * __fdividef(1 - small, 1 + small);
    }
    INLINE float operator()(float score) const { return limit > 0 ? bend(score) : score; }
    // The derivative where the result is `capped`.
    INLINE float slope(float capped) const { return limit > 0 ? 1 - capped * inverse * (capped * inverse) : 1; }
};

struct Plus {
    static constexpr float IDENTITY = 0;
    template <class U> INLINE U operator()(U a, U b) const { return a + b; }
};
// It drops a NaN, so whatever is computed from the maximum must see the values again.
struct Larger {
    static constexpr float IDENTITY = LOWEST;
    template <class U> INLINE U operator()(U a, U b) const { return max(a, b); }
};

// Each of `LANES` neighbouring lanes gets the result.
template <int LANES, class U, class Combine> INLINE U reduce_lanes(U x, Combine combine) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
    return x;
}

// Every thread of the block gets the result, in an order that only the block's size decides.
template <class Combine> INLINE float reduce_block(float x, Combine combine) {
    __shared__ float of_warp[32];
    x = reduce_lanes<32>(x, combine);
    __syncthreads();
    if (lane() == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    return reduce_lanes<32>(lane() < blockDim.x / 32 ? of_warp[lane()] : Combine::IDENTITY, combine);
}

// `ftc_ir::op::Dropout`, at one block of the model.
struct Dropout {
    static constexpr u32 CHANNEL_STRIDE = 0x9e3779b9;
    // Null if there is no dropout.
    const u32* keys;
    u32 site, block, threshold;
    float scale;

    static INLINE u32 mix(u32 x) {
        x = (x ^ x >> 16) * 0x7feb352d;
        x = (x ^ x >> 15) * 0x846ca68b;
        return x ^ x >> 16;
    }
    INLINE u32 seed(u32 token, u32 head = 0) const {
        return mix(keys[token] ^ mix(mix(site ^ block << 12) + head + CHANNEL_STRIDE));
    }
    INLINE bool keeps(u32 seed, u32 channel) const { return mix(seed + channel * CHANNEL_STRIDE) >= threshold; }
    INLINE float apply(u32 seed, u32 channel, float x) const { return keeps(seed, channel) ? x * scale : 0; }
};
