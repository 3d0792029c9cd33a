// What generated bodies (body.py) are made of. A skeleton sees its work as `outer` matrices of rows by columns, gives
// each thread N = SPANS x WIDTH columns, and calls the body's
//   begin    once for those columns, to work out what is the same in every row;
//   fetch    to ask for a row's operands, well before they are needed;
//   visit    to compute and store that row's results, and add its terms to `sums`.
// `given` are operands that the skeleton has in registers, and `returned` is a result that it wants there.
#include "math.cuh"

// A thread's columns start at `column`. With LANES, that many adjacent threads share each whole row, and a thread's
// spans are LANES x WIDTH apart. Those beyond the row's end are passed over.
template <class I, int SHARING = 0>
struct At {
    static constexpr int LANES = SHARING;
    I outer, column, columns;
    u32 warp = ~0u;  // the threads that visit a row at this time

    template <int WIDTH> INLINE I start(int span) const { return column + span * LANES * WIDTH; }
    template <int WIDTH> INLINE bool has(int span) const { return !LANES || start<WIDTH>(span) < columns; }
};

#define EACH UNROLLED (int i = 0; i < N; ++i)
#define EACH_SPAN UNROLLED (int span = 0; span < SPANS; ++span) if (at.template has<WIDTH>(span))
#define BEGIN template <class Place> static INLINE void begin(const Arguments& a, const Place& at, Columns& c)
#define FETCH template <class Place> static INLINE void fetch(const Arguments& a, const Place& at, I row, Data& d)
#define VISIT                                                                                                \
    template <class Place, class Sums, class Given, class Returned>                                          \
    static INLINE void visit(const Arguments& a, const Place& at, I row, const Columns& c, const Data& d,    \
                             Sums& sums, const Given& given, Returned& returned)
#define SAMPLE                         \
    template <class Place, class Sums> \
    static INLINE void sample(const Arguments& a, const Place& at, const Columns& c, const Data& d, Sums& to)

template <class E, int WIDTH, int SPANS, class Place>
INLINE void read_run(Pack<E, WIDTH> (&to)[SPANS], const Place& at, const E* row) {
    if (Place::LANES) UNROLLED (int span = 0; span < SPANS; ++span) to[span] = {};
    EACH_SPAN to[span] = fetch<WIDTH>(row + at.template start<WIDTH>(span));
}

template <class E, int WIDTH, int SPANS, class Place, class Offset>
INLINE void read_run(Pack<E, WIDTH> (&to)[SPANS], const Place& at, const E* row, Offset offset) {
    if (Place::LANES) UNROLLED (int span = 0; span < SPANS; ++span) to[span] = {};
    EACH_SPAN UNROLLED (int i = 0; i < WIDTH; ++i) to[span].at[i] = row[offset(at.template start<WIDTH>(span) + i)];
}

template <int WIDTH, int SPANS, class E, class Place, class Value>
INLINE void write_run(const Place& at, E* row, Value value) {
    EACH_SPAN {
        decltype(value(0)) values[WIDTH];
        UNROLLED (int i = 0; i < WIDTH; ++i) values[i] = value(span * WIDTH + i);
        store(row + at.template start<WIDTH>(span), values);
    }
}

template <int WIDTH, int SPANS, class E, class Place, class Value, class Offset>
INLINE void write_run(const Place& at, E* row, Value value, Offset offset) {
    EACH_SPAN UNROLLED (int i = 0; i < WIDTH; ++i) row[offset(at.template start<WIDTH>(span) + i)] = E(value(span * WIDTH + i));
}

template <class E, class Place, class Value>
INLINE void write_one(const Place& at, E* row, Value value) {
    if (at.column == 0) *row = E(value(0));
}

// The lowest bit is that of the run's first column. A run of fewer than eight may start within a byte.
template <int WIDTH, int SPANS, class Place>
INLINE void read_mask(u32 (&to)[SPANS], const Place& at, const u8* row) {
    UNROLLED (int span = 0; span < SPANS; ++span) {
        auto start = at.template start<WIDTH>(span);
        to[span] = at.template has<WIDTH>(span) ? row[start >> 3] >> (WIDTH < 8 ? start & 7 : 0) : 0;
    }
}

template <class Value>
INLINE u32 mask_of(Value value, int first = 0) {
    u32 bits = 0;
    UNROLLED (int i = 0; i < 8; ++i) if (value(first + i)) bits |= 1 << i;
    return bits;
}

template <int SPANS, int WIDTH = 8, class Place, class Value>
INLINE void write_mask(const Place& at, u8* row, Value value) {
    EACH_SPAN row[at.template start<WIDTH>(span) >> 3] = mask_of(value, span * WIDTH);
}

// For a skeleton that gathers the bytes of a body's one mask, to store them as words.
struct MaskWord {
    u8* row;
    u32 bits;
};
template <class I>
struct Gathering : At<I> {
    MaskWord& word;
    int byte;
};

template <int SPANS, class I, class Value>
INLINE void write_mask(const Gathering<I>& at, u8* row, Value value) {
    at.word.row = row, at.word.bits |= mask_of(value) << 8 * at.byte;
}

template <int WIDTH, int SPANS, class Place, class Value>
INLINE auto row_sum(const Place& at, Value value) {
    constexpr int LANES = Place::LANES;
    decltype(value(0)) sum = 0;
    EACH_SPAN UNROLLED (int i = 0; i < WIDTH; ++i) sum += value(span * WIDTH + i);
    UNROLLED (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(at.warp, sum, distance);
    return sum;
}

template <int WIDTH, int SPANS, class Place, class Value>
INLINE auto row_mean(const Place& at, Value value) {
    return row_sum<WIDTH, SPANS>(at, value) * (1 / decltype(value(0))(at.columns));
}

template <int WIDTH, int SPANS, class Place, class Value>
INLINE auto row_variance(const Place& at, Value value) {
    auto mean = row_mean<WIDTH, SPANS>(at, value);
    return row_mean<WIDTH, SPANS>(at, [&](int i) { return (value(i) - mean) * (value(i) - mean); });
}

// Where a skeleton has nothing to give, or wants nothing back.
struct Nothing {};

// What `begin` gives, for a table in shared memory. The gap puts neighbours in other banks.
template <class Body>
struct Spaced {
    typename Body::Columns columns;
    u32 gap[sizeof(columns) / 16 % 2 ? 8 : 4];
};

// The result of a body that makes one value of each given one: a convolution's prologue.
template <class Body, class Place, class E>
INLINE Pack<E, Body::N> transformed(const typename Body::Arguments& a, const Place& at, const typename Body::Columns& c,
                                    const typename Body::Data& d, Pack<E, Body::N> pack) {
    float given[1][Body::N], returned[Body::N];
    Nothing nothing;
    UNROLLED (int i = 0; i < Body::N; ++i) given[0][i] = pack[i];
    Body::visit(a, at, 0, c, d, nothing, given, returned);
    return packed<E>(returned);
}
