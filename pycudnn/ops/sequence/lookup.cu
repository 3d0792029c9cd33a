// Rows of a table, picked by `count` indices. GROUP threads work on each index, WIDTH elements at a time.
//   T   the table's type     Y   that of the picked rows or their gradient     A   the arithmetic's     INDEX   the indices'
#include "index.cuh"

struct Picks {
    const INDEX* indices;
    i64 count, rows, columns;
    double padding;  // the row that gets no gradient, or NaN

    INLINE i64 row(i64 place) const { return index_of(double(indices[place]), rows, padding); }
};

// For each row that is picked: how often, and one of the places that pick it, which does the row's work.
struct Usage {
    int uses, owner;
};

INLINE i64 own_place() { return (i64(blockIdx.x) * 256 + threadIdx.x) / GROUP; }

#define OVER_COLUMNS for (i64 column = threadIdx.x % GROUP * WIDTH; column < p.columns; column += GROUP * WIDTH)

KERNEL(256) lookup_forward(Picks p, Y* y, const T* table, Fault* fault, i64 site) {
    wait_for_inputs();
    i64 place = own_place();
    if (place >= p.count) return;
    i64 row = p.row(place);
    if (row == INVALID && threadIdx.x % GROUP == 0) report(fault, site, double(p.indices[place]));
    OVER_COLUMNS {
        A values[WIDTH] = {};
        if (row >= 0) load(values, table + row * p.columns + column);
        store(y + place * p.columns + column, values);
    }
}

// GROUP is 1.
KERNEL(256) lookup_check(Picks p, Fault* fault, i64 site) {
    wait_for_inputs();
    if (i64 place = own_place(); place < p.count && p.row(place) == INVALID) report(fault, site, double(p.indices[place]));
}

// `usage` starts at zero. GROUP is 1.
KERNEL(256) lookup_count_uses(Picks p, Usage* usage) {
    wait_for_inputs();
    i64 place = own_place(), row = place < p.count ? p.row(place) : IGNORED;
    if (row < 0) return;
    atomicAdd(&usage[row].uses, 1);
    usage[row].owner = int(place);
}

// GROUP is a warp, and WIDTH 1.
KERNEL(256) lookup_renorm(Picks p, T* table, const Usage* usage, double most, double power) {
    wait_for_inputs();
    i64 place = own_place(), row = place < p.count ? p.row(place) : IGNORED;
    bool owns = row >= 0 && usage[row].owner == place;
    A sum = 0;
    if (owns) OVER_COLUMNS {
        A size = fabs(A(table[row * p.columns + column]));
        sum += power == 2 ? size * size : A(pow(size, A(power)));
    }
    A norm = pow(sum_across<GROUP>(sum), A(1 / power)), factor = A(most) / (norm + A(1e-7));
    if (owns && norm > A(most)) OVER_COLUMNS table[row * p.columns + column] = T(A(table[row * p.columns + column]) * factor);
}

// Adds each place's gradient to its row of `sums`, or with `at_owner` to the row at its owner's place. WIDTH is 1.
KERNEL(256) lookup_scatter(Picks p, A* sums, const Y* dy, const Usage* usage, double scale, i64 by_uses, i64 at_owner) {
    wait_for_inputs();
    i64 place = own_place(), row = place < p.count ? p.row(place) : IGNORED;
    if (row < 0) return;
    A factor = by_uses ? A(scale) / usage[row].uses : A(scale);
    A* to = sums + (at_owner ? usage[row].owner : row) * p.columns;
#pragma unroll 4
    OVER_COLUMNS atomicAdd(to + column, factor * A(dy[place * p.columns + column]));
}

// Each owner adds its row of `sums` to the table's gradient, which so is rounded to 16 bits only once.
KERNEL(256) lookup_settle(Picks p, T* dw, const A* sums, const Usage* usage) {
    wait_for_inputs();
    i64 place = own_place(), row = place < p.count ? p.row(place) : IGNORED;
    if (row < 0 || usage[row].owner != place) return;
    OVER_COLUMNS dw[row * p.columns + column] = T(A(dw[row * p.columns + column]) + sums[place * p.columns + column]);
}

// The same sums in a fixed order. Each owner is a warp, which reads the indices 32 at a time until it has met all
// its row's uses, and takes 32 * WIDTH columns that blockIdx.y chooses.
KERNEL(256) lookup_gather(Picks p, T* dw, const Y* dy, const Usage* usage, double scale, i64 by_uses) {
    wait_for_inputs();
    i64 place = own_place(), row = place < p.count ? p.row(place) : IGNORED;
    if (row < 0 || usage[row].owner != place) return;
    int lane = threadIdx.x % 32, uses = usage[row].uses;
    A factor = by_uses ? A(scale) / uses : A(scale);
    for (i64 chunk = blockIdx.y; chunk * 32 * WIDTH < p.columns; chunk += gridDim.y) {
        i64 column = (chunk * 32 + lane) * WIDTH;
        A sums[WIDTH] = {}, values[WIDTH];
        for (i64 first = uses == 1 ? place : 0, left = uses; left > 0; first += 32) {
            bool same = first + lane < p.count && p.row(first + lane) == row;
            u32 found = sum_across<32>(u32(same) << lane);
            for (i64 at = first; found; found >>= 1, ++at) {
                if (!(found & 1)) continue;
                --left;
                if (column >= p.columns) continue;
                load(values, dy + at * p.columns + column);
                UNROLLED (int i = 0; i < WIDTH; ++i) sums[i] += values[i];
            }
        }
        if (column < p.columns) {
            load(values, dw + row * p.columns + column);
            UNROLLED (int i = 0; i < WIDTH; ++i) values[i] += factor * sums[i];
            store(dw + row * p.columns + column, values);
        }
    }
}
