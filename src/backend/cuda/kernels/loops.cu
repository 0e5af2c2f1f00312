// What generated loops call. `kernel/scalar.rs` defines the arithmetic.

// Integers wrap, which C++ promises only for unsigned ones.
template <class T> DEVICE T add(T a, T b) { return a + b; }
template <class T> DEVICE T subtract(T a, T b) { return a - b; }
template <class T> DEVICE T multiply(T a, T b) { return a * b; }
template <class T> DEVICE T divide(T a, T b) { return a / b; }
template <class T> DEVICE T negate(T a) { return -a; }
template <class T> DEVICE T magnitude(T a) { return fabs(a); }
DEVICE i64 add(i64 a, i64 b) { return (u64)a + (u64)b; }
DEVICE i64 subtract(i64 a, i64 b) { return (u64)a - (u64)b; }
DEVICE i64 multiply(i64 a, i64 b) { return (u64)a * (u64)b; }
DEVICE i64 negate(i64 a) { return 0 - (u64)a; }
DEVICE i64 magnitude(i64 a) { return a < 0 ? negate(a) : a; }
DEVICE i64 divide(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? negate(a) : a / b; }

// Unlike fmax and fmin, these pass a NaN on.
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }

// The instruction saturates, but turns a NaN into the lowest integer.
DEVICE i64 to_integer(float x) { return x != x ? 0 : __float2ll_rz(x); }
DEVICE i64 to_integer(double x) { return x != x ? 0 : __double2ll_rz(x); }
DEVICE i64 to_integer(bool x) { return x; }
DEVICE i64 to_integer(i64 x) { return x; }

DEVICE i64 clamp_index(i64 index, i64 count) { return index < 0 ? 0 : index < count ? index : count - 1; }

DEVICE u64 mix64(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

DEVICE u32 mix32(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE float uniform(i64 seed, u64 stream, u64 position) {
    const u64 key = mix64((u64)seed + (stream + 1) * 0x9e3779b97f4a7c15ull);
    const u32 first = mix32((u32)position + (u32)key);
    const u32 second = mix32(first ^ ((u32)(key >> 32) + (u32)(position >> 32)));
    return (float)(second >> 8) * (1.0f / (1 << 24));
}

template <int Step, class Index> DEVICE Index count_trips(Index start, Index end) {
    return start < end ? (end - start + Step - 1) / Step : 0;
}

struct Sum { template <class T> static DEVICE T join(T a, T b) { return add(a, b); } };
struct Max { template <class T> static DEVICE T join(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> static DEVICE T join(T a, T b) { return minimum(a, b); } };

// One slot for each thread of the largest block.
__shared__ u64 exchange[256];

// Joins the values of the `Lanes` threads that share a row and lie `Step` apart, and gives each the result.
// Both are powers of two, and the whole block must call it.
template <class Op, int Lanes, int Step, class T, int N> DEVICE void join_lanes(T (&values)[N]) {
    constexpr int span = Lanes * Step;
    constexpr int gap = Step > 32 ? Step : 32;
    EACH(j, N) {
        T value = values[j];
#pragma unroll
        for (int distance = Step; distance < span && distance < 32; distance *= 2) {
            value = Op::join(value, __shfl_xor_sync(0xffffffffu, value, distance));
        }
        if constexpr (span > gap) {
            T* slots = (T*)exchange;
            slots[threadIdx.x] = value;
            __syncthreads();
            const u32 first = threadIdx.x / span * span + threadIdx.x % gap;
            value = slots[first];
            EACH(other, span / gap - 1) value = Op::join(value, slots[first + (other + 1) * gap]);
            __syncthreads();
        }
        values[j] = value;
    }
}

// When several blocks share a row, each publishes its part and takes a ticket. The one that arrives last joins
// the parts in a fixed order, so the result does not depend on which block that is.
template <class T, int N> DEVICE void publish(T* parts, u64 place, const T (&values)[N]) {
    EACH(j, N) parts[place * N + j] = values[j];
}

// The counter wraps to 0 with the last ticket, ready for the next launch.
DEVICE bool arrives_last(u32* counter, u32 blocks) {
    __threadfence();
    __syncthreads();
    const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1);
    __threadfence();
    return last;
}

// Volatile loads pass the multiprocessor's own cache, which other blocks' stores do not reach.
template <class Op, class T, int N> DEVICE void collect(T (&values)[N], const volatile T* parts, u64 place) {
    EACH(j, N) values[j] = Op::join(values[j], (T)parts[place * N + j]);
}

// A launch of several loops has a table that begins with one entry for each, in the order of their blocks.
struct Member {
    u64 first_block;
    u32 arguments;  // Where they begin in the table.
    u32 body;
};

DEVICE Member find_member(const u64* table, u32 count) {
    const Member* members = (const Member*)table;
    u32 low = 0;
    while (count > 1) {
        const u32 half = count / 2;
        if (members[low + half].first_block <= blockIdx.x) low += half;
        count -= half;
    }
    return members[low];
}
