// Adds up the partial sums of products whose work several blocks have shared.

// Dense f32 matrices that add up to a product, or to its transpose.
struct Shares {
    Epilogue epilogue;
    const float* sums;
    u32 count, transposed;
};

struct Finish {
    Shares products[MAX_FINISHED];
};

KERNEL(SWEEP_THREADS) gemm_finish(const __grid_constant__ Finish finish) {
    const auto& [epilogue, sums, count, transposed] = finish.products[blockIdx.y];
    const u32 size = epilogue.rows.room * epilogue.cols, pitch = transposed ? epilogue.rows.room : epilogue.cols;
    const u32 element = blockIdx.x * blockDim.x + threadIdx.x;
    if (element >= size) return;
    const u32 row = transposed ? element % pitch : element / pitch,
              col = transposed ? element / pitch : element % pitch;
    const u64 at = u64(row) * epilogue.pitch + col;
    Vec<1> total = {};
    if (row < epilogue.rows.live()) {
#pragma unroll 4
        for (u32 share = 0; share < count; share++) total[0] += sums[share * size + element];
        total =
            epilogue.result(total, epilogue.load_start<Vec<1>>(at), {epilogue.bias ? widen(epilogue.bias[col]) : 0});
    }
    epilogue.store(at, total);
}
