// The primitives of `ftc_ir::formula`, by their names there. Each passes a NaN on.

INLINE float Neg(float x) { return -x; }
INLINE float Exp(float x) { return expf(x); }
INLINE float Log(float x) { return logf(x); }
INLINE float Sqrt(float x) { return sqrtf(x); }
INLINE float Relu(float x) { return x < 0 ? 0 : x; }
INLINE float Step(float x) { return x > 0 ? 1 : x <= 0 ? 0 : x; }
INLINE float Detach(float x) { return x; }
INLINE float Softplus(float x) { return Relu(x) + log1pf(expf(-fabsf(x))); }
INLINE float NormalCdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

// The exponential cannot overflow, and σ(x) and σ(-x) share it.
INLINE float Sigmoid(float x) {
    const float small = exponential(-fabsf(x)), high = __fdividef(1, 1 + small);
    return x >= 0 ? high : small * high;
}

INLINE float Add(float a, float b) { return a + b; }
INLINE float Sub(float a, float b) { return a - b; }
INLINE float Mul(float a, float b) { return a * b; }
INLINE float Div(float a, float b) { return a / b; }
INLINE float Min(float a, float b) { return a < b || a != a ? a : b; }
