// output = factor * the REDUCTION of FORMULA over some axes. KEPT and REDUCED count the two kinds of axis.
// A block has `along` threads for each of 256 / along results, and gridDim.y blocks share those results.
// Neighbouring threads follow whichever kind of axis is innermost in memory.
#include "walk.cuh"

enum Reduction { SUM, PRODUCT, MAX, MIN, ARGMAX, ARGMIN };

struct alignas(16) Partial {
    A value;
    i64 index;  // of the value, for the arg reductions; -1 while there is none
};

INLINE Partial combine(Partial a, Partial b) {
    if (a.index < 0) return b;
    if (b.index < 0) return a;
    if (REDUCTION == SUM) return {A(a.value + b.value), 0};
    if (REDUCTION == PRODUCT) return {A(a.value * b.value), 0};
    if (REDUCTION == MAX) return {maximum(a.value, b.value), 0};
    if (REDUCTION == MIN) return {minimum(a.value, b.value), 0};
    Partial first = a.index < b.index ? a : b, second = a.index < b.index ? b : a;
    bool beaten = REDUCTION == ARGMAX ? !(second.value <= first.value) : !(second.value >= first.value);
    return beaten && first.value == first.value ? second : first;
}

INLINE Partial over_block(Partial own, int place, int along, int distance) {
    __shared__ Partial shared[256];
    for (int half = along / 2; half > 0; half /= 2) {
        shared[threadIdx.x] = own;
        __syncthreads();
        if (place < half) own = combine(own, shared[threadIdx.x + half * distance]);
        __syncthreads();
    }
    return own;
}

KERNEL(256) reduce(i64 results, i64 length, i64 along, i64 reduced_is_inner, double factor, Axes<KEPT> kept,
                   Axes<REDUCED> reduced, Scalars scalars, Partial* partials, u32* tickets,
                   OUTPUT* output INPUTS(PARAMETER)) {
    wait_for_inputs();
    int abreast = 256 / int(along), distance = reduced_is_inner ? 1 : abreast;
    int place = reduced_is_inner ? threadIdx.x % int(along) : threadIdx.x / abreast;
    I result = I(blockIdx.x) * abreast + (reduced_is_inner ? threadIdx.x / int(along) : threadIdx.x % abreast);
    bool live = result < results;
    I start[OPERANDS] = {};
    Partial own = {A(0), -1};
    if (live) {
        locate(kept, result, start);
#pragma unroll 4
        for (I index = I(blockIdx.y * along) + place; index < length; index += I(gridDim.y * along)) {
            I offset[OPERANDS] = {};
            locate(reduced, index, offset);
#define NAME(number, type, kind) A x##number = A(input##number[start[number] + offset[number]]);
            INPUTS(NAME)
            own = combine(own, {A(FORMULA), index});
        }
    }
    own = over_block(own, place, along, distance);
    if (gridDim.y > 1) {
        if (live && place == 0) partials[result * gridDim.y + blockIdx.y] = own;
        if (!is_last(tickets + blockIdx.x, gridDim.y)) return;
        own = {A(0), -1};
        if (live)
            for (int block = place; block < gridDim.y; block += along)
                own = combine(own, partials[result * gridDim.y + block]);
        own = over_block(own, place, along, distance);
    }
    if (!live || place != 0) return;
    if (own.index < 0) own.value = A(REDUCTION == PRODUCT);
    if (REDUCTION >= ARGMAX) output[start[0]] = OUTPUT(own.index);
    else output[start[0]] = factor == 1 ? OUTPUT(own.value) : OUTPUT(own.value * factor);
}
