// Padding and resizing along 1 to 3 AXES. Along each, an output is a weighted sum of a few inputs, as METHOD says.
// With ADJOINT the kernel goes the other way. That is a gather too, so there are no atomics and the bits repeat.
// A thread writes PATCH by PATCH pixels. It reads type S and writes T, and P is the type of positions.
#include "pixels.cuh"

enum Method { REFLECT, REPLICATE, CIRCULAR, NEAREST, LINEAR, CUBIC };

constexpr int TAPS = METHOD == CUBIC ? 4 : METHOD == LINEAR ? 2 : 1;

struct Axis {
    int inputs, outputs;
    int before, after;     // the paddings
    float inverse, shift;  // outputs to an input, roughly; and 0.5 if positions are those of the pixels' centres
    double ratio;          // inputs to an output
};

// Where an output lies among the inputs.
struct Position {
    int whole;
    A fraction;
};

// A product that does not fuse with the sum after it, so that it rounds as it does on the host.
INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

INLINE Position locate(const Axis& axis, int output) {
    // The weights are constants then, and the pixels of a patch share their loads.
    if (DOUBLING) return {(output >> 1) - (TAPS > 1 && !(output & 1)), output & 1 ? A(0.25) : A(0.75)};
    P position = rounded_product(P(axis.ratio), P(output) + P(axis.shift)) - P(TAPS > 1 ? axis.shift : 0);
    P whole = floor(position);
    return {int(whole), A(position - whole)};
}

// Keys's cubic convolution, with a = -3/4.
INLINE A cubic(int tap, A fraction) {
    A d = tap < 2 ? fraction + (1 - tap) : (tap - 1) - fraction;
    return tap == 1 || tap == 2 ? (A(1.25) * d - A(2.25)) * d * d + 1 : ((A(3.75) - A(0.75) * d) * d - 6) * d + 3;
}

// Calls visit(input, weight) for each input of an output.
template <class Visit>
INLINE void for_inputs(const Axis& axis, int output, Visit visit) {
    int at = output - axis.before, last = axis.inputs - 1;
    if (METHOD == REFLECT) visit(at < 0 ? -at : at > last ? 2 * last - at : at, A(1));
    else if (METHOD == REPLICATE) visit(min(max(at, 0), last), A(1));
    else if (METHOD == CIRCULAR) {  // what is cropped takes no part
        int period = axis.inputs + min(axis.before, 0) + min(axis.after, 0);
        visit(at < 0 ? at + period : at > last ? at - period : at, A(1));
    } else {
        Position p = locate(axis, output);
        UNROLLED (int tap = 0; tap < TAPS; ++tap) {
            A weight = TAPS == 1 ? A(1) : TAPS == 4 ? cubic(tap, p.fraction) : tap ? p.fraction : 1 - p.fraction;
            visit(min(max(p.whole + tap - (TAPS - 1) / 2, 0), last), weight);
        }
    }
}

// The first output whose taps reach as far as this input, for the passes that have to search.
INLINE int first_output(const Axis& axis, int input) {
    if (!ADJOINT || METHOD < NEAREST || DOUBLING || input == 0) return 0;
    // The guess is too low by more than float can be wrong.
    int least = input - TAPS / 2, output = max(int(float(least) * axis.inverse * 0.999999f) - 1, 0);
#pragma unroll 1
    while (output < axis.outputs && locate(axis, output).whole < least) ++output;
    return output;
}

// Calls visit(output, weight) for each output that an input is part of, and for some others with a weight of 0.
// In resizing they lie within a run of REACH, and a spare step repeats the first of them. So its loads need no
// branch and can all be in flight at once, and yet an infinity spreads no further than it should.
template <int REACH, class Visit>
INLINE void for_outputs(const Axis& axis, int input, int first, Visit visit) {
    int last = axis.inputs - 1, own = input + axis.before;
    auto visit_if = [&](bool wanted, int output) { visit(output, A(wanted && u32(output) < u32(axis.outputs))); };
    if (METHOD == REFLECT) {
        visit_if(input > 0, axis.before - input), visit_if(true, own), visit_if(input < last, own + 2 * (last - input));
    } else if (METHOD == REPLICATE) {
        int end = input == last ? axis.outputs : min(own + 1, axis.outputs);
        for (int output = input ? max(own, 0) : 0; output < end; ++output) visit(output, A(1));
    } else if (METHOD == CIRCULAR) {
        int period = axis.inputs + min(axis.before, 0) + min(axis.after, 0);
        bool kept = u32(own) < u32(axis.outputs);
        visit_if(kept, own - period), visit_if(kept, own), visit_if(kept, own + period);
    } else if (DOUBLING && METHOD == NEAREST) {
        visit(2 * input, A(1)), visit(2 * input + 1, A(1));
    } else if (DOUBLING) {
        visit(max(2 * input - 1, 0), A(0.25)), visit(2 * input, A(0.75));
        visit(2 * input + 1, A(0.75)), visit(min(2 * input + 2, axis.outputs - 1), A(0.25));
    } else {
        constexpr int UNROLL = REACH_T * REACH_H * REACH_W <= 64 ? REACH : 1;
#pragma unroll UNROLL
        for (int step = 0; step < REACH; ++step) {
            A sum = 0;
            for_inputs(axis, first + step, [&](int source, A weight) { sum += source == input ? weight : A(0); });
            bool wanted = first + step < axis.outputs && sum != 0;
            visit(wanted ? first + step : min(first, axis.outputs - 1), wanted ? sum : A(0));
        }
    }
}

template <bool PRESENT, int REACH, class Visit>
INLINE void for_sources(const Axis& axis, int place, int first, Visit visit) {
    if constexpr (!PRESENT) visit(0, A(1));
    else if constexpr (ADJOINT) for_outputs<REACH>(axis, place, first, visit);
    else for_inputs(axis, place, visit);
}

// The pitches are the distances from one pixel to the next.
KERNEL(256) resample(i64 count, Grid grid, Divisor frames, Axis deep, Axis down, Axis along, T* out, i64 out_pitch,
                     const S* source, i64 source_pitch) {
    wait_for_inputs();
    I index = I(blockIdx.x) * 256 + I(threadIdx.x);
    if (index >= count) return;
    Spot spot = spot_of(grid, index);
    // Knowing that these are small, the optimiser can halve them again once they are doubled.
    if (PATCH > 1) spot.row &= 0x1fffffff, spot.column &= 0x1fffffff;
    I volume = spot.image;
    int frame = AXES == 3 ? frames.take(volume) : 0;
    int front = first_output(deep, frame), top = first_output(down, spot.row), left = first_output(along, spot.column);
    auto length = [](const Axis& axis) { return ADJOINT ? axis.outputs : axis.inputs; };
    A sums[PATCH][PATCH][WIDTH] = {};
    bool used = !ADJOINT;
    UNROLLED (int a = 0; a < PATCH; ++a) UNROLLED (int b = 0; b < PATCH; ++b)
        for_sources<AXES == 3, REACH_T>(deep, frame, front, [&](int t, A frame_weight) {
            for_sources<AXES >= 2, REACH_H>(down, spot.row * PATCH + a, top, [&](int row, A row_weight) {
                I line = ((volume * length(deep) + t) * length(down) + row) * length(along);
                for_sources<true, REACH_W>(along, spot.column * PATCH + b, left, [&](int column, A column_weight) {
                    A weight = frame_weight * row_weight * column_weight;
                    const S* from = source + ((line + column) * I(source_pitch) + spot.channel);
                    auto pixel = fetch_if(!ADJOINT || METHOD >= NEAREST || weight != 0, from, Pack<S, WIDTH>{});
                    used |= weight != 0;
                    UNROLLED (int c = 0; c < WIDTH; ++c) sums[a][b][c] += weight * A(pixel.at[c]);
                });
            });
        });
    UNROLLED (int a = 0; a < PATCH; ++a) UNROLLED (int b = 0; b < PATCH; ++b) {
        I row = (spot.image * I(grid.rows.size) + spot.row) * PATCH + a;
        I pixel = (row * I(grid.columns.size) + spot.column) * PATCH + b;
        if (!used) UNROLLED (int c = 0; c < WIDTH; ++c) sums[a][b][c] = 0;
        store(out + (pixel * I(out_pitch) + spot.channel), sums[a][b]);
    }
}
