// The end of a matrix product: `out = start + bias + scale · sum`.

struct Epilogue {
    void* out;
    // Each may be null. `start` has the type and pitch of `out`, and may be it.
    const void* start;
    const T* bias;
    Rows rows;
    u32 cols, pitch, wide;
    float scale;

    template <class V> INLINE V load_start(u64 at) const {
        if (!start) return {};
        return wide ? V::load(static_cast<const float*>(start) + at) : V::load(static_cast<const T*>(start) + at);
    }
    template <class V> INLINE V result(V sum, V begun, V biases) const {
        return V::of([&](int i) { return scale * sum[i] + biases[i] + begun[i]; });
    }
    template <class V> INLINE void store(u64 at, V values) const {
        if (wide) values.store(static_cast<float*>(out) + at);
        else values.store(static_cast<T*>(out) + at);
    }
};
