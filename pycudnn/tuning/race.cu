// Helpers for timing. Both may start early (see runtime/kernel.py), so both wait for the kernel before.
__device__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Bits that are ordinary numbers of either sign in all four float types. Zeros would run faster than real
// data, because they draw less power.
extern "C" __global__ void fill_with_noise(unsigned* words, long long count) {
    wait_for_inputs();
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        unsigned hash = (unsigned)i * 2654435761u;
        words[i] = ((hash ^ hash >> 15) * 2246822519u & 0x81ff81ffu) | 0x3c003c00u;
    }
}

// Keeps the device busy while the host queues what is to be timed, so that launch costs stay out of the times.
extern "C" __global__ void stall(long long cycles) {
    wait_for_inputs();
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
