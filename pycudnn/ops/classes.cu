// Log softmax of a matrix of `rows` by `classes`, with GROUP threads on each row.
// T is the type of the scores, Y of the output, and A of the arithmetic.
#include "common.cuh"

struct Place {
    i64 start;
    bool live;  // threads beyond the last row repeat it, since all must take part in the sums
};

INLINE Place find_row(i64 rows, i64 classes) {
    i64 row = (i64(blockIdx.x) * 256 + threadIdx.x) / GROUP;
    return {min(row, rows - 1) * classes, row < rows};
}

#define OVER_ROW for (i64 at = row.start + threadIdx.x % GROUP; at < row.start + classes; at += GROUP)

KERNEL(256) log_softmax_forward(i64 rows, i64 classes, Y* y, const T* x) {
    wait_for_inputs();
    Place row = find_row(rows, classes);
    A largest = -INFINITE, sum = 0;
    OVER_ROW largest = maximum(largest, A(x[at]));
    largest = across<GROUP>(largest, [](A a, A b) { return maximum(a, b); });
    OVER_ROW sum += exp(A(x[at]) - largest);
    A logarithm = log(sum_across<GROUP>(sum));
    if (row.live) OVER_ROW y[at] = Y(A(x[at]) - largest - logarithm);
}

KERNEL(256) log_softmax_backward(i64 rows, i64 classes, T* dx, const Y* dy, const Y* y) {
    wait_for_inputs();
    Place row = find_row(rows, classes);
    A sum = 0;
    OVER_ROW sum += A(dy[at]);
    sum = sum_across<GROUP>(sum);
    if (row.live) OVER_ROW dx[at] = T(A(dy[at]) - exp(A(y[at])) * sum);
}
