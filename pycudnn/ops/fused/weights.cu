// Brings many parameters, of type P, to the 16-bit type T in one launch. A block does 2048 elements of one job.
#include "common.cuh"

struct Job {
    T* to;
    const P *from, *gain, *shift;
    const float *mean, *variance;  // of a batch norm to fold in, if there is one
    u32 rows, columns;             // multiples of 8, except that a bias has one column
    float eps;
    u32 transposed;                // then both are multiples of 64
};

struct Jobs {
    u32 end[JOBS];  // the block after each job's last
    Job at[JOBS];
};

KERNEL(256) convert_weights(const __grid_constant__ Jobs jobs) {
    __shared__ float tile[32][65];
    int number = 0;
    UNROLLED (int step = JOBS / 2; step; step /= 2) if (jobs.end[number + step - 1] <= blockIdx.x) number += step;
    const Job& job = jobs.at[number];
    u32 block = blockIdx.x - (number ? jobs.end[number - 1] : 0), index = (block * 256 + threadIdx.x) * 8;
    auto gain = [&](u32 row) {
        float spread = job.variance[row] + job.eps;
        return (job.gain ? float(job.gain[row]) : 1) * (spread == 0 ? 0 : rsqrt(spread));
    };
    wait_for_inputs();
    float values[8] = {};
    if (job.transposed) {
        u32 top = block / (job.columns / 64) * 32, left = block % (job.columns / 64) * 64;
        load(values, job.from + (top + threadIdx.x / 8) * job.columns + left + threadIdx.x % 8 * 8);
        UNROLLED (int i = 0; i < 8; ++i) tile[threadIdx.x / 8][threadIdx.x % 8 * 8 + i] = values[i];
        __syncthreads();
        UNROLLED (int i = 0; i < 8; ++i) values[i] = tile[threadIdx.x % 4 * 8 + i][threadIdx.x / 4];
        store(job.to + (left + threadIdx.x / 4) * job.rows + top + threadIdx.x % 4 * 8, values);
    } else if (index < job.rows * job.columns) {
        if (job.from) load(values, job.from + index);
        if (job.variance && job.columns == 1) {
            UNROLLED (int i = 0; i < 8; ++i)
                values[i] = (values[i] - job.mean[index + i]) * gain(index + i) + (job.shift ? float(job.shift[index + i]) : 0);
        } else if (job.variance) {
            float factor = gain(index / job.columns);
            UNROLLED (int i = 0; i < 8; ++i) values[i] *= factor;
        }
        store(job.to + index, values);
    }
}
