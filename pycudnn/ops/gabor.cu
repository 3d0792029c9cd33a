// Gabor orientation filters: a weight (O, I, M, KH, KW) times each of a bank's M filters makes an ordinary
// weight (O M, I M, KH, KW). A thread takes WIDTH adjacent elements of the weight, and their M products.
// WIDTH is above 1 only where both arrays are in C order, which DENSE says.
#include "strided.cuh"

constexpr int TAPS = KH * KW;

struct Place {
    T *weight, *expanded;
    I orientation_step;
    int tap;
};

// `row` is the number of elements for one output plane.
INLINE bool locate(Place& place, i64 count, const Divisor& row, const Strided<T, 5>& weight,
                   const Strided<T>& expanded) {
    I index = (I(blockIdx.x) * 256 + I(threadIdx.x)) * WIDTH, plane = index;
    int within = row.take(plane), channel = within / TAPS, tap = within % TAPS;
    place.weight = DENSE ? weight.data + index : weight.at(plane, channel / M, channel % M, tap / KW, tap % KW);
    place.expanded = DENSE ? expanded.at(plane * M) + within : expanded.at(plane * M, channel, tap / KW, tap % KW);
    place.orientation_step = expanded.step[0], place.tap = tap;
    return index < count;
}

KERNEL(256) gabor_forward(i64 count, Divisor row, Strided<T, 5> weight, Strided<T> expanded, const A* bank) {
    wait_for_inputs();
    Place place;
    if (!locate(place, count, row, weight, expanded)) return;
    A values[WIDTH], products[M][WIDTH];
    load(values, place.weight);
    UNROLLED (int a = 0; a < M; ++a) UNROLLED (int i = 0; i < WIDTH; ++i)
        products[a][i] = values[i] * bank[a * TAPS + u32(place.tap + i) % TAPS];
    UNROLLED (int a = 0; a < M; ++a) store(place.expanded + a * place.orientation_step, products[a]);
}

KERNEL(256) gabor_backward(i64 count, Divisor row, Strided<T, 5> weight, Strided<T> expanded, const A* bank,
                           double scale, i64 accumulate) {
    wait_for_inputs();
    Place place;
    if (!locate(place, count, row, weight, expanded)) return;
    A gradients[M][WIDTH], totals[WIDTH] = {};
    UNROLLED (int a = 0; a < M; ++a) load(gradients[a], place.expanded + a * place.orientation_step);
    if (accumulate) load(totals, place.weight);
    UNROLLED (int i = 0; i < WIDTH; ++i) {
        A sum = 0;
        UNROLLED (int a = 0; a < M; ++a) sum += gradients[a][i] * bank[a * TAPS + u32(place.tap + i) % TAPS];
        totals[i] += A(scale) * sum;
    }
    store(place.weight, totals);
}
