// Casts, zeros, and the search for values that are not finite.

template <class U> INLINE void convert(Rows rows, u64 cols, const T* x, U* out) {
    const u64 live = x ? rows.live() * cols : 0;
    by_width(cols, [&](auto zeros) {
        across_grid(rows.room * cols, zeros, [&](auto v, u64 at) { (at < live ? v.load(x + at) : v).store(out + at); });
    });
}

KERNEL(SWEEP_THREADS) zero(Rows rows, u64 cols, T* out) { convert(rows, cols, nullptr, out); }
KERNEL(SWEEP_THREADS) cast_to_f32(Rows rows, u64 cols, const T* x, f32* out) { convert(rows, cols, x, out); }
#ifndef ELEMENT_IS_f16
KERNEL(SWEEP_THREADS) cast_to_bf16(Rows rows, u64 cols, const T* x, bf16* out) { convert(rows, cols, x, out); }
#endif
#ifndef ELEMENT_IS_bf16
KERNEL(SWEEP_THREADS) cast_to_f16(Rows rows, u64 cols, const T* x, f16* out) { convert(rows, cols, x, out); }
#endif

KERNEL(SWEEP_THREADS) not_finite(Rows rows, u64 cols, Strided<const T> x, u32* flag) {
    bool found = false;
    by_width(cols, [&](auto zeros) {
        across_grid(rows.live() * cols, zeros, [&](auto values, u64 at) {
            values = values.load(x.at(at, x.gap ? at / cols : 0));
            UNROLL for (int i = 0; i < values.WIDTH; i++)
                found |= !(fabsf(values[i]) <= -LOWEST);
        });
    });
    if (__any_sync(WHOLE_WARP, found) && lane() == 0) atomicOr(flag, 1u);
}
