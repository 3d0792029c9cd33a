// The part of the emulator that all kernels share. A thread is a fiber, and blocks run one after another.
#include <ucontext.h>

#include <vector>

#include "emulator.h"

Dimensions threadIdx, blockIdx, gridDim, blockDim;

namespace emulator {
unsigned char* shared_memory;
static ucontext_t scheduler, fibers[1024];
static bool progress, finished[1024];
static struct Meeting { unsigned waiting, round; } meetings[16 + 2048];

void yield() { swapcontext(&fibers[threadIdx.x], &scheduler); }
void arrive(unsigned name, unsigned count) {
    Meeting& meeting = meetings[name];
    progress = true;
    if (++meeting.waiting == count) meeting = {0, meeting.round + 1};
}
void meet(unsigned name, unsigned count) {
    unsigned round = meetings[name].round;
    arrive(name, count);
    while (meetings[name].round == round) yield();
}

// Each lane in the mask shows the others a value, and `look` is given them all by lane.
template <class V, class Look>
void among_lanes(unsigned mask, V value, Look look) {
    static V shown[1024];
    unsigned warp = threadIdx.x / 32 * 32, name = 16 + warp + __builtin_ctz(mask) + 1024 * (mask == ~0u);
    shown[threadIdx.x] = value;
    meet(name, __builtin_popcount(mask));
    look(shown + warp);
    meet(name, __builtin_popcount(mask));
}

float widened(bool bf16, uint16_t x) { return bf16 ? __uint_as_float(unsigned(x) << 16) : float(bits_as<_Float16>(x)); }
uint16_t narrowed(bool bf16, float x) {
    unsigned word = bits_as<unsigned>(x);
    return !bf16 ? bits_as<uint16_t>(_Float16(x)) : x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

void Barrier::change(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes, progress = true;
    if (!pending && !bytes) pending = count, phase ^= 1;
}

struct Copy { unsigned to; const void* from; size_t bytes; };
static std::vector<Copy> copies[1024];

void start_copy(unsigned to, const void* from, size_t bytes) { copies[threadIdx.x].push_back({to, from, bytes}); }
void finish_copies() {
    for (auto [to, from, bytes] : std::exchange(copies[threadIdx.x], {}))
        memset(shared_at(to), 0, 16), memcpy(shared_at(to), from, bytes);
}

static uint16_t& swizzled(unsigned address) { return *(uint16_t*)shared_at(address ^ (address >> 7 & 7) << 4); }

struct TensorMap { const uint16_t* data; int sizes[4], steps[4], box[4], stride; };

void fetch_box(unsigned to, const void* described, unsigned done, int c, int x, int y, int n) {
    auto& map = *(const TensorMap*)described;
    int count = map.box[0] * map.box[1] * map.box[2] * map.box[3];
    for (int i = 0; i < count; ++i) {
        int at[] = {c, x, y, n}, rest = i;
        long offset = 0;
        bool inside = true;
        for (int axis = 0; axis < 4; rest /= map.box[axis++]) {
            if (!axis || !map.stride) at[axis] += rest % map.box[axis];
            inside &= at[axis] >= 0 && at[axis] < map.sizes[axis], offset += long(at[axis]) * map.steps[axis];
        }
        swizzled(to + 2 * i) = inside ? map.data[offset] : 0;
        if (map.stride && i % 64 == 63 && (x += map.stride) >= map.sizes[1] && (x = 0, y += map.stride) >= map.sizes[2]) y = 0, ++n;
    }
    barrier(done).change(0, -2 * count);
}

void wgmma(bool bf16, bool transposed, Registers<float> d, uint64_t a, uint64_t b) {
    auto element = [&](uint64_t tile, int row, int k) {
        unsigned start = (tile & 0x3fff) << 4, further = (tile >> 16 & 0x3fff) << 4, pitch = (tile >> 32 & 0x3fff) << 4;
        if (transposed) return widened(bf16, swizzled(start + row / 64 * further + k / 8 * pitch + k % 8 * 128 + row % 64 * 2));
        return widened(bf16, swizzled(start + row / 8 * pitch + row % 8 * 128 + 2 * k));
    };
    int t = threadIdx.x % 128;
    float left[2][16];
    for (int i = 0; i < 32; ++i) left[i / 16][i % 16] = element(a, t / 32 * 16 + t % 32 / 4 + i / 16 * 8, i % 16);
    for (size_t i = 0; i < d.size(); ++i)
        for (int k = 0; k < 16; ++k) *d.begin()[i] += left[i / 2 % 2][k] * element(b, i / 4 * 8 + t % 4 * 2 + i % 2, k);
}

void ldmatrix(bool transposed, Registers<unsigned> to, unsigned address) {
    among_lanes(~0u, address, [&](unsigned* rows) {
        int t = threadIdx.x % 32;
        for (size_t m = 0; m < to.size(); ++m) {
            auto at = [&](int row, int column) { return unsigned(((uint16_t*)shared_at(rows[8 * m + row]))[column]); };
            *to.begin()[m] = transposed ? at(t % 4 * 2, t / 4) | at(t % 4 * 2 + 1, t / 4) << 16 : at(t / 4, t % 4 * 2) | at(t / 4, t % 4 * 2 + 1) << 16;
        }
    });
}

void mma(bool bf16, int depth, Registers<float> d, Fragments own) {
    among_lanes(~0u, own, [&](Fragments* lanes) {
        int t = threadIdx.x % 32;
        for (int i = 0; i < 4; ++i)
            for (int k = 0; k < depth; ++k)
                *d.begin()[i] += widened(bf16, lanes[t / 4 * 4 + k % 8 / 2].a[k / 8 * 2 + i / 2] >> k % 2 * 16) *
                         widened(bf16, lanes[(t % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8] >> k % 2 * 16);
    });
}

static void (*body)();

// False if the threads wait for each other in a circle.
static bool run_block() {
    static char stacks[640][64 << 10];
    memset(shared_memory, 0xff, SHARED_BYTES);
    for (unsigned t = 0; t < blockDim.x; ++t) {
        getcontext(&fibers[t]);
        fibers[t].uc_stack = {stacks[t], 0, sizeof stacks[t]}, fibers[t].uc_link = &scheduler, finished[t] = false;
        makecontext(&fibers[t], +[] { body(), finished[threadIdx.x] = progress = true; }, 0);
    }
    for (bool waiting = true; waiting;) {
        waiting = progress = false;
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
            if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]), waiting |= !finished[threadIdx.x];
        if (waiting && !progress) return false;
    }
    return true;
}

bool run_grid(void (*thread)(), unsigned char* shared) {
    body = thread, shared_memory = shared;
    memset(meetings, 0, sizeof meetings);
    for (auto& waiting : copies) waiting.clear();
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
            if (!run_block()) return false;
    return true;
}

uint64_t shuffle(unsigned mask, uint64_t value, int lane) {
    among_lanes(mask, value, [&](uint64_t* all) { value = all[lane]; });
    return value;
}
}  // namespace emulator

void __syncthreads() { emulator::meet(0, blockDim.x); }
void __syncwarp() { emulator::among_lanes(~0u, 0, [](int*) {}); }
unsigned __ballot_sync(unsigned mask, int vote) {
    unsigned votes = 0;
    emulator::among_lanes(mask, vote, [&](int* all) { for (int lane = 0; lane < 32; ++lane) votes |= unsigned(all[lane] != 0) << lane; });
    return votes & mask;
}
unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned word = 0;
    for (int k = 0; k < 4; ++k) word |= ((uint64_t(high) << 32 | low) >> (choice >> 4 * k & 7) * 8 & 255) << 8 * k;
    return word;
}
