// Enough of CUDA to run our kernels as host C++ (emulator.py). Each kernel builds this anew, so most is in emulator.cpp.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

using std::isfinite, std::isinf, std::isnan;
struct Dimensions { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
extern Dimensions threadIdx, blockIdx, gridDim, blockDim;

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class To, class From> To bits_as(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline double __longlong_as_double(long long x) { return bits_as<double>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* at, unsigned top) { return std::exchange(*at, *at >= top ? 0 : *at + 1); }

namespace emulator {
constexpr size_t SHARED_BYTES = 232 << 10;
extern unsigned char* shared_memory;
inline unsigned char* shared_at(unsigned address) { return shared_memory + int(address); }

void yield();
void arrive(unsigned name, unsigned count);
void meet(unsigned name, unsigned count);
uint64_t shuffle(unsigned mask, uint64_t value, int lane);

float widened(bool bf16, uint16_t x);
uint16_t narrowed(bool bf16, float x);

struct Barrier {
    uint16_t count, pending : 15, phase : 1;
    int bytes;

    void change(int arrivals, int more_bytes);
};
inline Barrier& barrier(unsigned address) { return *(Barrier*)shared_at(address); }

void start_copy(unsigned to, const void* from, size_t bytes);
void finish_copies();
void fetch_box(unsigned to, const void* described, unsigned done, int c, int x, int y = 0, int n = 0);

template <class T> using Registers = std::initializer_list<T*>;
struct Fragments { unsigned a[4], b[2]; };
void wgmma(bool bf16, bool transposed, Registers<float> d, uint64_t a, uint64_t b);
void ldmatrix(bool transposed, Registers<unsigned> to, unsigned address);
void mma(bool bf16, int depth, Registers<float> d, Fragments own);

bool run_grid(void (*thread)(), unsigned char* shared);

template <class T> T argument(const void* bytes) { T value; memcpy(&value, bytes, sizeof value); return value; }

template <class... Parameters, size_t... N>
bool run(void (*kernel)(Parameters...), void** arguments, const int* sizes, std::index_sequence<N...>) {
    // It lies beside the kernel's own __shared__ variables, so that an offset of 32 bits reaches those too.
    alignas(1024) static unsigned char shared[SHARED_BYTES];
    static decltype(kernel) function;
    static void** given;
    if (((sizeof(Parameters) != sizes[N]) || ...)) return false;
    function = kernel, given = arguments;
    return run_grid([] { function(argument<Parameters>(given[N])...); }, shared);
}
template <class... Parameters>
bool run(void (*kernel)(Parameters...), void** arguments, const int* sizes) {
    return run(kernel, arguments, sizes, std::index_sequence_for<Parameters...>());
}
}  // namespace emulator

inline size_t __cvta_generic_to_shared(const void* pointer) { return unsigned((const unsigned char*)pointer - emulator::shared_memory); }
void __syncthreads();
void __syncwarp();
unsigned __ballot_sync(unsigned mask, int vote);
unsigned __byte_perm(unsigned low, unsigned high, unsigned choice);
template <class V> V __shfl_sync(unsigned mask, V value, int lane) {
    static_assert(sizeof value <= sizeof(uint64_t));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits_as<V>(emulator::shuffle(mask, bits, lane));
}
template <class V> V __shfl_xor_sync(unsigned mask, V value, int distance) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance); }
