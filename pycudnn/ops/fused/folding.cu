// The small matrices of a batch norm that is folded into the 1x1 convolution before it. folding.py has the algebra.
// The convolution takes CHANNELS, at most 256, to PLANES. P is the parameters' type and T the data's.
#include "common.cuh"

// Thread c < CHANNELS gets the sum of element c of `count` rows that lie `step` apart. The block has 256 threads.
INLINE double sum_of_shares(const float* from, int count, int step) {
    __shared__ double parts[8][CHANNELS];
    double sums[CHANNELS / 64][4] = {};
#pragma unroll 3
    for (int share = threadIdx.x / 16; share < count; share += 16)
        UNROLLED (int strip = 0; strip < CHANNELS / 64; ++strip) {
            double values[4];
            load(values, from + i64(share) * step + strip * 64 + threadIdx.x % 16 * 4);
            UNROLLED (int i = 0; i < 4; ++i) sums[strip][i] += values[i];
        }
    __syncthreads();
    UNROLLED (int strip = 0; strip < CHANNELS / 64; ++strip) UNROLLED (int i = 0; i < 4; ++i) {
        double sum = sums[strip][i] + __shfl_xor_sync(~0u, sums[strip][i], 16);
        if (threadIdx.x % 32 < 16) parts[threadIdx.x / 32][strip * 64 + threadIdx.x % 16 * 4 + i] = sum;
    }
    __syncthreads();
    double total = 0;
    if (threadIdx.x < CHANNELS) UNROLLED (int warp = 0; warp < 8; ++warp) total += parts[warp][threadIdx.x];
    return total;
}

// Thread 64 r + c of 512 gets the sum over j < DEPTH of left(j)[r] right[j][c]. Right's rows are CHANNELS apart.
template <int DEPTH, class Left>
INLINE float small_product(Left left, const float* right) {
    alignas(16) __shared__ float parts[16][8][64];
    float sums[8][4] = {};
#pragma unroll 8
    for (int turn = 0; turn < DEPTH / 32; ++turn) {
        int j = turn * 32 + threadIdx.x / 16;
        float factors[8], values[4];
        load(values, right + j * CHANNELS + threadIdx.x % 16 * 4);
        left(j, factors);
        UNROLLED (int r = 0; r < 8; ++r) UNROLLED (int c = 0; c < 4; ++c) sums[r][c] += factors[r] * values[c];
    }
    __syncthreads();
    UNROLLED (int r = 0; r < 8; ++r) {
        UNROLLED (int c = 0; c < 4; ++c) sums[r][c] += __shfl_xor_sync(~0u, sums[r][c], 16);
        if (threadIdx.x % 32 < 16) store(parts[threadIdx.x / 32][r] + threadIdx.x % 16 * 4, sums[r]);
    }
    __syncthreads();
    float total = 0;
    UNROLLED (int warp = 0; warp < 16; ++warp) total += parts[warp][threadIdx.x / 64][threadIdx.x % 64];
    return total;
}

INLINE float sum_across_64(float value) {
    __shared__ float warps[16];
    value = sum_across<32>(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warps[threadIdx.x / 64 * 2] + warps[threadIdx.x / 64 * 2 + 1];
}

INLINE float inverse_deviation(float variance, double eps) {
    return variance + float(eps) == 0 ? 0 : rsqrt(variance + float(eps));
}

// What the forward pass leaves for the backward pass.
struct Kept {
    float weight[PLANES][CHANNELS], spread[PLANES][CHANNELS], variance[PLANES], mean[CHANNELS];
};

// A block makes one row of the input's covariance.
KERNEL(256) covariance(i64 rows, float* matrix, Kept* kept, const float* shares, i64 count) {
    __shared__ double own_mean;
    wait_for_inputs();
    constexpr int STEP = CHANNELS * (CHANNELS + 1);
    double product = sum_of_shares(shares + blockIdx.x * CHANNELS, count, STEP) / rows;
    double mean = sum_of_shares(shares + CHANNELS * CHANNELS, count, STEP) / rows;
    if (threadIdx.x == blockIdx.x) kept->mean[blockIdx.x] = own_mean = mean;
    __syncthreads();
    if (threadIdx.x < CHANNELS) matrix[blockIdx.x * CHANNELS + threadIdx.x] = product - own_mean * mean;
}

// A block finds the statistics of eight planes, and folds them into the weights.
KERNEL(512) fold(i64 rows, T* folded, float* folded_bias, Kept* kept, float* running_mean, float* running_variance,
                 const float* matrix, const P* weight, const P* bias, const P* gain, const P* shift, double eps,
                 double momentum) {
    wait_for_inputs();
    int plane = blockIdx.x * 8 + threadIdx.x / 64, c = threadIdx.x % 64;
    alignas(16) __shared__ float columns[CHANNELS][8];
    auto column = [&](int j, float (&factors)[8]) { load(factors, columns[j]); };
    float own[CHANNELS / 64], centre[CHANNELS / 64], mean = 0, variance = 0, offset = 0;
    UNROLLED (int strip = 0; strip < CHANNELS / 64; ++strip) {
        columns[strip * 64 + c][threadIdx.x / 64] = own[strip] = float(weight[plane * CHANNELS + strip * 64 + c]);
        centre[strip] = kept->mean[strip * 64 + c];
    }
    __syncthreads();
    float scale = gain ? float(gain[plane]) : 1, level = shift ? float(shift[plane]) : 0;
    UNROLLED (int strip = 0; strip < CHANNELS / 64; ++strip) {
        float spread = small_product<CHANNELS>(column, matrix + strip * 64);
        kept->spread[plane][strip * 64 + c] = spread, kept->weight[plane][strip * 64 + c] = own[strip];
        mean += own[strip] * centre[strip], variance += own[strip] * spread;
    }
    mean = sum_across_64(mean), variance = maximum(sum_across_64(variance), 0.f);
    scale *= inverse_deviation(variance, eps);
    // The mean is taken away as the rounded weights will make it, however large it is.
    UNROLLED (int strip = 0; strip < CHANNELS / 64; ++strip) {
        T rounded = folded[plane * CHANNELS + strip * 64 + c] = T(scale * own[strip]);
        offset += float(rounded) * centre[strip];
    }
    offset = sum_across_64(offset);
    if (c) return;
    folded_bias[plane] = level - offset, kept->variance[plane] = variance;
    float rate = momentum, rest = 1 - momentum;
    if (running_mean) running_mean[plane] = rest * running_mean[plane] + rate * (mean + (bias ? float(bias[plane]) : 0));
    if (running_variance) running_variance[plane] = rest * running_variance[plane] + rate * variance * (float(rows) / (rows - 1));
}

// The gradient of the convolution's output is gain (g - level) - slope (output - its mean).
struct Trend {
    float gain[PLANES], level[PLANES], slope[PLANES];
};

// A block finds one plane's trend, and accumulates its parameters' gradients.
KERNEL(256) unfold(i64 rows, Trend* trend, P* weight_gradient, P* gain_gradient, P* shift_gradient, const Kept* kept,
                   const float* shares, i64 count, const P* gain, double eps, double scale) {
    wait_for_inputs();
    constexpr int STEP = PLANES * (CHANNELS + 1);
    int plane = blockIdx.x, c = threadIdx.x % CHANNELS;
    float mean = kept->mean[c], old = kept->weight[plane][c], spread = kept->spread[plane][c];
    float inverse = inverse_deviation(kept->variance[plane], eps), factor = (gain ? float(gain[plane]) : 1) * inverse;
    double sum = 0;
    for (int share = threadIdx.x; share < count; share += 256) sum += shares[i64(share) * STEP + PLANES * CHANNELS + plane];
    double product = sum_of_shares(shares + plane * CHANNELS, count, STEP);
    sum = sum_across<256>(sum);
    float centred = product - sum * mean;
    float dot = sum_across<256>(threadIdx.x < CHANNELS ? centred * old : 0.f), slope = dot * inverse * inverse;
    auto add = [&](P* to, int at, float term) {
        if (to) to[at] = P(float(to[at]) + float(scale) * term);
    };
    if (threadIdx.x < CHANNELS) add(weight_gradient, plane * CHANNELS + c, factor * (centred - slope * spread));
    if (threadIdx.x) return;
    add(gain_gradient, plane, dot * inverse), add(shift_gradient, plane, sum);
    trend->gain[plane] = factor, trend->level[plane] = sum / rows, trend->slope[plane] = factor * slope / rows;
}

// The weights that take [g | input] to the input's gradient, for eight channels (blockIdx.x) and a strip of the
// input (blockIdx.y). Each strip writes a row of the bias. That comes from the rounded weights, so that the gradient
// sums to zero over the batch.
KERNEL(512) adjoint(T* weights, float* biases, const Trend* trend, const Kept* kept, const P* weight) {
    wait_for_inputs();
    int first = blockIdx.x * 8, channel = first + threadIdx.x / 64, c = threadIdx.x % 64, across = blockIdx.y * 64 + c;
    T* row = weights + channel * (PLANES + CHANNELS);
    float offset = 0;
#pragma unroll 4
    for (int plane = across; plane < PLANES; plane += CHANNELS) {
        T rounded = row[plane] = T(float(weight[plane * CHANNELS + channel]) * trend->gain[plane]);
        offset += float(rounded) * trend->level[plane];
    }
    auto sloped = [&](int plane, float (&factors)[8]) {
        load(factors, weight + plane * CHANNELS + first);
        UNROLLED (int r = 0; r < 8; ++r) factors[r] *= -trend->slope[plane];
    };
    T rounded = row[PLANES + across] = T(small_product<PLANES>(sloped, &kept->weight[0][blockIdx.y * 64]));
    offset = sum_across_64(offset + float(rounded) * kept->mean[across]);
    if (c == 0) biases[blockIdx.y * CHANNELS + channel] = -offset;
}
