// Scores over classes: a matrix of `rows` by `classes`. T is the type of the scores, and A of the arithmetic.
#include "common.cuh"

#if defined(GROUP)  // log softmax, with GROUP threads on each row. Y is the type of the output.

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

#else  // negative log likelihood. TARGET is the type of the targets, which may be whole floats.

// The row's class, or -1 if it is to be ignored, or -2 if it is not a class.
INLINE i64 class_of(double target, i64 classes, double ignored) {
    if (target == ignored) return -1;
    return target >= 0 && target < classes && target == floor(target) ? i64(target) : -2;
}

// One block. Gives the loss if there is a `loss`, and the divisor of its mean if there is a `divisor`.
KERNEL(1024) nll_sum(i64 rows, i64 classes, A* loss, A* divisor, const T* x, const TARGET* targets,
                     const A* weights, double ignored, i64 average, Fault* fault, i64 site) {
    wait_for_inputs();
    A sum = 0, total = 0;
    for (i64 row = threadIdx.x; row < rows; row += 1024) {
        i64 target = class_of(double(targets[row]), classes, ignored);
        if (target == -2) report(fault, site, double(targets[row]));
        if (target < 0) continue;
        A weight = weights ? weights[target] : A(1);
        total += weight;
        if (loss) sum -= weight * A(x[row * classes + target]);
    }
    sum = sum_across<1024>(sum), total = sum_across<1024>(total);
    if (threadIdx.x) return;
    if (!average || total == 0) total = 1;
    if (loss) *loss = sum / total;
    if (divisor) *divisor = total;
}

KERNEL(256) nll_gradient(i64 rows, i64 classes, T* dx, const A* divisor, const TARGET* targets, const A* weights,
                         double ignored) {
    wait_for_inputs();
    i64 at = i64(blockIdx.x) * 256 + threadIdx.x, row = at / classes;
    if (row >= rows) return;
    i64 target = class_of(double(targets[row]), classes, ignored);
    dx[at] = T(target == at - row * classes ? -(weights ? weights[target] : A(1)) / *divisor : A(0));
}

#endif
