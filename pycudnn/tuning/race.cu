// Helpers for timing and checking. All may start early (see runtime/kernel.py), so all wait for the kernel before.
__device__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Ordinary numbers of either sign, in whichever float type `exponents` was made for. Zeros would run faster than
// real data, because they draw less power.
extern "C" __global__ void fill_with_noise(unsigned* words, long long count, long long seed, long long exponents) {
    wait_for_inputs();
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        unsigned long long hash = (unsigned long long)(i + (seed << 40)) * 0x9e3779b97f4a7c15ull;
        hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15ull;
        hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15ull;
        words[i] = ((unsigned)(hash >> 32) & 0x81ff81ffu) | (unsigned)exponents;
    }
}

// `type` is 0 for float64, 1 for float32, 2 for bfloat16 and 3 for float16.
__device__ double element(const void* array, long long i, long long type) {
    if (type == 0) return ((const double*)array)[i];
    if (type == 1) return ((const float*)array)[i];
    unsigned short bits = ((const unsigned short*)array)[i];
    if (type == 2) return __uint_as_float((unsigned)bits << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

// Each thread leaves the largest difference and the largest magnitude that it met. A NaN stays.
extern "C" __global__ void compare(double* out, const void* a, const void* b, long long count, long long type) {
    wait_for_inputs();
    long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    double difference = 0, magnitude = 0;
    for (long long i = first; i < count; i += gridDim.x * blockDim.x) {
        double x = element(a, i, type), gap = fabs(x - element(b, i, type));
        if (gap > difference || gap != gap) difference = gap;
        if (fabs(x) > magnitude) magnitude = fabs(x);
    }
    out[2 * first] = difference;
    out[2 * first + 1] = magnitude;
}
