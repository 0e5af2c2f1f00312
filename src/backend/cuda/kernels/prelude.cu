// Types, conversions and memory access for every kernel. NVRTC compiles this with no headers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__

// `blocks` of `threads` should fit a multiprocessor. Each step of `EASED` halves them, and so doubles the registers.
#ifndef EASED
#define EASED 0
#endif
#define KERNEL(threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, ((blocks) + (1 << EASED) - 1) >> EASED)

#define EACH(j, count) _Pragma("unroll") for (int j = 0; j < (count); j++)

// Elements that memory holds in another form than the one they are computed in.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct flag { u8 bits; };

// A kernel's only parameter: its pointers and sizes.
template <int N> struct Arguments { u64 at[N]; };

template <class T> DEVICE T* global(u64 address) { return (T*)__cvta_global_to_generic(address); }
template <class Index> DEVICE Index thread_index() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

template <class T> DEVICE T widen(T x) { return x; }
DEVICE i64 widen(int x) { return x; }
DEVICE i64 widen(u8 x) { return x; }
DEVICE bool widen(flag x) { return x.bits != 0; }
DEVICE float widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// The type that an element is computed in.
template <class T> using Wide = decltype(widen(T()));

// Halves round to nearest even and overflow to infinity; narrow integers wrap.
template <class T> DEVICE T narrow(Wide<T> x) { return (T)x; }
template <> DEVICE flag narrow<flag>(bool x) { return {(u8)x}; }
template <> DEVICE f16 narrow<f16>(float x) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
    return half;
}
template <> DEVICE bf16 narrow<bf16>(float x) {
    bf16 half;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    half.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return half;
}

template <int Bytes> struct Word;
template <> struct Word<1> { u8 bits; };
template <> struct Word<2> { u16 bits; };
template <> struct Word<4> { u32 bits; };
template <> struct Word<8> { uint2 bits; };
template <> struct Word<16> { uint4 bits; };

// Neighbouring elements that one instruction moves.
template <class T, int Count> union Pack {
    typedef decltype(Word<sizeof(T) * Count>::bits) Bits;
    Bits bits;
    T items[Count];
};

// Loads N elements, `Packed` at a time. The stride is 1 unless they come one by one.
template <int Packed, class T, int N> DEVICE void load(Wide<T> (&values)[N], const T* from, u64 stride = 1) {
    EACH(part, N / Packed) {
        Pack<T, Packed> pack;
        pack.bits = *(const typename Pack<T, Packed>::Bits*)(from + part * Packed * stride);
        EACH(j, Packed) values[part * Packed + j] = widen(pack.items[j]);
    }
}

// Stores `Count` elements in the same way. A single value is repeated.
template <int Count, int Packed, class T, int N>
DEVICE void store(T* to, const Wide<T> (&values)[N], u64 stride = 1) {
    EACH(part, Count / Packed) {
        Pack<T, Packed> pack;
        EACH(j, Packed) pack.items[j] = narrow<T>(values[(part * Packed + j) % N]);
        *(typename Pack<T, Packed>::Bits*)(to + part * Packed * stride) = pack.bits;
    }
}

// The same at the end of a row, where only the first `valid` elements may be there. A load repeats the last.
template <int Packed, class T, int N> DEVICE void load(Wide<T> (&values)[N], const T* from, u64 stride, int valid) {
    if (valid == N) return load<Packed>(values, from, stride);
    EACH(j, N) values[j] = widen(from[min(j, valid - 1) * stride]);
}
template <int Count, int Packed, class T, int N>
DEVICE void store(T* to, const Wide<T> (&values)[N], u64 stride, int valid) {
    if (valid == Count) return store<Count, Packed>(to, values, stride);
    EACH(j, Count) if (j < valid) to[j * stride] = narrow<T>(values[j % N]);
}

// The same for N neighbours that are aligned to their joint size, or to 16 bytes if that is less.
template <class T, int N> DEVICE void load_all(Wide<T> (&values)[N], const T* from) {
    load<(sizeof(T) * N > 16 ? 16 / sizeof(T) : N)>(values, from);
}
template <class T, int N> DEVICE void store_all(T* to, const Wide<T> (&values)[N]) {
    store<N, (sizeof(T) * N > 16 ? 16 / sizeof(T) : N)>(to, values);
}

template <class T, int N> DEVICE void fill(T (&values)[N], T value) { EACH(j, N) values[j] = value; }

// Splits off the fastest coordinate of an index.
template <class Index> DEVICE int take(Index& index, int size) {
    const int coordinate = index % size;
    index /= size;
    return coordinate;
}
