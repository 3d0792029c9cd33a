// Batch normalisation and bias gradients: work on a matrix of `rows` by `channels`, one channel a column.
//   T   the data's type     P   the parameters' type     A   the type of arithmetic and statistics
// A thread owns WIDTH adjacent channels, and LANES threads side by side make a tile. A block covers one
// tile (blockIdx.x) and shares the rows with the gridDim.y - 1 others on it. So a thread's channels never
// change, and their coefficients stay in registers.
#include "common.cuh"

constexpr int TILE = LANES * WIDTH, DEPTH = THREADS / LANES;
constexpr int BATCH = 4;  // rows that a thread loads before it uses any, to keep the memory bus busy

typedef Pack<T, WIDTH> Row;

INLINE int first_channel() { return blockIdx.x * TILE + threadIdx.x % LANES * WIDTH; }

// Calls visit(offset, x's elements, y's elements) for each of this thread's rows. y is read only if BOTH.
template <bool BOTH, class Visit>
INLINE void for_rows(i64 rows, i64 channels, const T* x, const T* y, Visit visit) {
    if (first_channel() >= channels) return;
    i64 stride = i64(gridDim.y) * DEPTH * channels, end = rows * channels;
    i64 offset = (i64(blockIdx.y) * DEPTH + threadIdx.x / LANES) * channels + first_channel();
    for (; offset < end; offset += BATCH * stride) {
        Row xs[BATCH], ys[BATCH];
        UNROLLED (int i = 0; i < BATCH; ++i)
            if (offset + i * stride < end) {
                xs[i] = fetch<WIDTH>(x + offset + i * stride);
                if (BOTH) ys[i] = fetch<WIDTH>(y + offset + i * stride);
            }
        UNROLLED (int i = 0; i < BATCH; ++i)
            if (offset + i * stride < end) visit(offset + i * stride, xs[i], ys[i]);
    }
}

struct Sums {
    A first[WIDTH], second[WIDTH];
};

// Adds up the block's sums. Thread t < TILE is left with those of the tile's channel t.
INLINE void over_block(Sums& sums, A& first, A& second) {
    __shared__ A shared[THREADS / 32][2][TILE];
    UNROLLED (int i = 0; i < WIDTH; ++i) {
        UNROLLED (int distance = LANES; distance < 32; distance *= 2) {
            sums.first[i] += __shfl_xor_sync(~0u, sums.first[i], distance);
            sums.second[i] += __shfl_xor_sync(~0u, sums.second[i], distance);
        }
    }
    if (threadIdx.x % 32 < LANES) {
        UNROLLED (int i = 0; i < WIDTH; ++i) {
            shared[threadIdx.x / 32][0][threadIdx.x % 32 * WIDTH + i] = sums.first[i];
            shared[threadIdx.x / 32][1][threadIdx.x % 32 * WIDTH + i] = sums.second[i];
        }
    }
    __syncthreads();
    first = second = 0;
    if (threadIdx.x < TILE) {
        UNROLLED (int warp = 0; warp < THREADS / 32; ++warp) {
            first += shared[warp][0][threadIdx.x];
            second += shared[warp][1][threadIdx.x];
        }
    }
}

// Adds up the sums of all the blocks on this tile, and calls finish(channel, first, second) once a channel.
template <class Finish>
INLINE void over_grid(Sums& sums, i64 channels, A* partials, u32* tickets, Finish finish) {
    A first, second;
    over_block(sums, first, second);
    if (gridDim.y > 1) {
        partials += i64(blockIdx.x) * gridDim.y * 2 * TILE;
        if (threadIdx.x < TILE) {
            partials[blockIdx.y * 2 * TILE + threadIdx.x] = first;
            partials[blockIdx.y * 2 * TILE + TILE + threadIdx.x] = second;
        }
        if (!is_last(tickets + blockIdx.x, gridDim.y)) return;
        sums = {};
#pragma unroll 2
        for (int block = threadIdx.x / LANES; block < gridDim.y; block += DEPTH) {
            Sums other;
            load(other.first, partials + block * 2 * TILE + threadIdx.x % LANES * WIDTH);
            load(other.second, partials + block * 2 * TILE + TILE + threadIdx.x % LANES * WIDTH);
            UNROLLED (int i = 0; i < WIDTH; ++i) sums.first[i] += other.first[i], sums.second[i] += other.second[i];
        }
        over_block(sums, first, second);
    }
    int channel = blockIdx.x * TILE + threadIdx.x;
    if (threadIdx.x < TILE && channel < channels) finish(channel, first, second);
}

INLINE A inverse_deviation(A variance, double eps) {
    return variance + A(eps) == 0 ? A(0) : rsqrt(variance + A(eps));
}

// This thread's channels of a vector, or `otherwise` if there is no such vector.
template <class E>
INLINE void per_channel(A (&to)[WIDTH], const E* from, i64 channels, A otherwise) {
    if (from && first_channel() < channels) load(to, from + first_channel());
    else UNROLLED (int i = 0; i < WIDTH; ++i) to[i] = otherwise;
}

#if defined(add_channel_sums_IS_WANTED)

KERNEL(THREADS) add_channel_sums(i64 rows, i64 channels, A* partials, u32* tickets, P* totals, const T* x,
                                 double scale) {
    wait_for_inputs();
    Sums sums = {};
    for_rows<false>(rows, channels, x, x, [&](i64, const Row& row, const Row&) {
        UNROLLED (int i = 0; i < WIDTH; ++i) sums.first[i] += A(row.at[i]);
    });
    over_grid(sums, channels, partials, tickets,
              [&](int channel, A sum, A) { totals[channel] = P(A(totals[channel]) + A(scale) * sum); });
}

#elif defined(statistics_IS_WANTED)

// Sums are taken about a pivot, the mean of four scattered rows, so that a large mean costs the variance
// no digits.
KERNEL(THREADS) statistics(i64 rows, i64 channels, A* partials, u32* tickets, A* mean, A* variance,
                           A* running_mean, A* running_variance, const T* x, double momentum) {
    __shared__ A pivots[TILE];
    wait_for_inputs();
    A pivot[WIDTH] = {};
    UNROLLED (int sample = 0; sample < 4; ++sample) {
        A values[WIDTH];
        per_channel(values, x + (rows * (131 + 241 * sample) >> 10) * channels, channels, 0);
        UNROLLED (int i = 0; i < WIDTH; ++i) pivot[i] += A(0.25) * values[i];
    }
    Sums sums = {};
    for_rows<false>(rows, channels, x, x, [&](i64, const Row& row, const Row&) {
        UNROLLED (int i = 0; i < WIDTH; ++i) {
            A offset = A(row.at[i]) - pivot[i];
            sums.first[i] += offset;
            sums.second[i] += offset * offset;
        }
    });
    if (threadIdx.x < LANES) UNROLLED (int i = 0; i < WIDTH; ++i) pivots[threadIdx.x * WIDTH + i] = pivot[i];
    over_grid(sums, channels, partials, tickets, [&](int channel, A sum, A squares) {
        A shift = sum / A(rows), spread = maximum(squares - sum * shift, A(0));
        A average = pivots[threadIdx.x] + shift, rest = A(1 - momentum);
        mean[channel] = average;
        variance[channel] = spread / A(rows);
        if (running_mean) running_mean[channel] = rest * running_mean[channel] + A(momentum) * average;
        if (running_variance)
            running_variance[channel] = rest * running_variance[channel] + A(momentum) * spread / A(rows - 1);
    });
}

#elif defined(normalise_IS_WANTED)

KERNEL(THREADS) normalise(i64 rows, i64 channels, T* y, const T* x, const A* mean, const A* variance,
                          const P* weight, const P* bias, double eps) {
    wait_for_inputs();
    A centre[WIDTH], spread[WIDTH], gain[WIDTH], shift[WIDTH];
    per_channel(centre, mean, channels, 0);
    per_channel(spread, variance, channels, 1);
    per_channel(gain, weight, channels, 1);
    per_channel(shift, bias, channels, 0);
    UNROLLED (int i = 0; i < WIDTH; ++i) gain[i] *= inverse_deviation(spread[i], eps);
    for_rows<false>(rows, channels, x, x, [&](i64 offset, const Row& row, const Row&) {
        A result[WIDTH];
        UNROLLED (int i = 0; i < WIDTH; ++i) result[i] = (A(row.at[i]) - centre[i]) * gain[i] + shift[i];
        store(y + offset, result);
    });
}

#elif defined(gradient_sums_IS_WANTED)

// Accumulates the parameters' gradients, and leaves what input_gradient must take away from dy: its mean
// (`level`), and its slope against x - mean.
KERNEL(THREADS) gradient_sums(i64 rows, i64 channels, A* partials, u32* tickets, A* level, A* slope,
                              P* weight_gradient, P* bias_gradient, const T* dy, const T* x, const A* mean,
                              const A* variance, double eps, double scale) {
    wait_for_inputs();
    A centre[WIDTH];
    per_channel(centre, mean, channels, 0);
    Sums sums = {};
    for_rows<true>(rows, channels, dy, x, [&](i64, const Row& gradient, const Row& row) {
        UNROLLED (int i = 0; i < WIDTH; ++i) {
            sums.first[i] += A(gradient.at[i]);
            sums.second[i] += A(gradient.at[i]) * (A(row.at[i]) - centre[i]);
        }
    });
    over_grid(sums, channels, partials, tickets, [&](int channel, A sum, A product) {
        A inverse = inverse_deviation(variance[channel], eps);
        A old_weight = weight_gradient ? A(weight_gradient[channel]) : A(0);
        A old_bias = bias_gradient ? A(bias_gradient[channel]) : A(0);
        level[channel] = sum / A(rows);
        slope[channel] = product * inverse * inverse / A(rows);
        if (weight_gradient) weight_gradient[channel] = P(old_weight + A(scale) * product * inverse);
        if (bias_gradient) bias_gradient[channel] = P(old_bias + A(scale) * sum);
    });
}

#elif defined(input_gradient_IS_WANTED)

// Outside TRAINING the statistics are constants, and x is not read.
KERNEL(THREADS) input_gradient(i64 rows, i64 channels, T* dx, const T* dy, const T* x, const A* mean,
                               const A* variance, const P* weight, const A* level, const A* slope, double eps) {
    wait_for_inputs();
    A centre[WIDTH], spread[WIDTH], gain[WIDTH], levels[WIDTH], slopes[WIDTH];
    per_channel(centre, mean, channels, 0);
    per_channel(spread, variance, channels, 1);
    per_channel(gain, weight, channels, 1);
    per_channel(levels, level, channels, 0);
    per_channel(slopes, slope, channels, 0);
    UNROLLED (int i = 0; i < WIDTH; ++i) gain[i] *= inverse_deviation(spread[i], eps);
    for_rows<TRAINING>(rows, channels, dy, x, [&](i64 offset, const Row& gradient, const Row& row) {
        A result[WIDTH];
        UNROLLED (int i = 0; i < WIDTH; ++i) {
            result[i] = A(gradient.at[i]);
            if (TRAINING) result[i] -= levels[i] + (A(row.at[i]) - centre[i]) * slopes[i];
            result[i] *= gain[i];
        }
        store(dx + offset, result);
    });
}

#endif
