// What generated attention kernels call: tiles in shared memory, and their products on tensor cores (sm_80 and later).
//
// A block owns OWN rows of one side, queries or keys, and walks over the other side a tile at a time. Each of its four
// warps has 16 of the rows. A `Fragment` is a warp's share of a product: element [n][i] of a thread lies in row
// `own_row(i / 2)` and column `column(n, i)`.

constexpr int OWN = 64, THREADS = 128;

template <int Columns> using Fragment = float[Columns / 8][4];

DEVICE int own_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
DEVICE int column(int n, int i) { return 8 * n + threadIdx.x % 4 * 2 + i % 2; }

extern __shared__ uint4 tiles[];

DEVICE u32 tile_address(int offset) { return __cvta_generic_to_shared(tiles) + offset; }

// Its error is far below the rounding to half precision that follows.
DEVICE float quick_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
}

// One instruction, where `Max` takes three. It too passes a NaN on.
struct Peak {
    static DEVICE float join(float a, float b) {
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
        return a;
    }
};

// Gives what to take from the scores under the new `peaks`, and the factors for the sums that were made under `old`.
DEVICE void raise_peaks(float (&old)[2], const float (&peaks)[2], float (&shifts)[2], float (&decays)[2]) {
    EACH(h, 2) {
        shifts[h] = peaks[h] == __uint_as_float(0xff800000) ? 0 : peaks[h];
        decays[h] = quick_exp(old[h] - shifts[h]);
        old[h] = peaks[h];
    }
}

// Starts a copy of 16 bytes, or of zeros.
DEVICE void copy_async(u32 to, const void* from, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(__cvta_generic_to_global(from)), "r"(is_there ? 16 : 0) : "memory");
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

template <bool Transposed> DEVICE void load_matrices(u32 (&to)[4], u32 from) {
    if (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
    }
}

template <class T> struct Cores;
#define CORES(T)                                                                                               \
    template <> struct Cores<T> {                                                                              \
        static DEVICE u32 pack(float low, float high) {                                                        \
            u32 pair;                                                                                          \
            asm("cvt.rn." #T "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                         \
            return pair;                                                                                       \
        }                                                                                                      \
        static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                             \
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "                            \
                         "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
                         : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                      \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
        }                                                                                                      \
    };
CORES(f16)
CORES(bf16)

// `Rows` rows of a matrix in shared memory, with zeros up to `Width` columns, a multiple of 16. A gap of 16 bytes
// after each row puts the eight rows that `ldmatrix` reads together into different banks.
template <class T, int Rows, int Width> struct Tile {
    static constexpr int PITCH = 2 * Width + 16;
    u32 address;

    // From row `first` of a matrix of `rows` by `columns`, a multiple of 8.
    DEVICE void fetch(const T* matrix, u64 pitch, int first, int rows, int columns) const {
        constexpr int words = Width / 8;
        EACH(trip, (Rows * words + THREADS - 1) / THREADS) {
            const u32 word = trip * THREADS + threadIdx.x;
            const int row = word / words, at = word % words * 8;
            const bool is_there = first + row < rows && at < columns;
            const T* from = is_there ? matrix + (first + row) * pitch + at : matrix;
            if (Rows * words % THREADS == 0 || row < Rows) copy_async(address + row * PITCH + 2 * at, from, is_there);
        }
    }
};

// The warp's rows of `own` times the transpose of `other`.
template <class T, int Step, int Width>
DEVICE void multiply_rows(Fragment<Step>& out, Tile<T, OWN, Width> own, Tile<T, Step, Width> other) {
    const u32 lane = threadIdx.x % 32;
    const u32 left = own.address + (threadIdx.x / 32 * 16 + lane % 16) * own.PITCH + lane / 16 * 16;
    const u32 right = other.address + (lane / 16 * 8 + lane % 8) * other.PITCH + lane / 8 % 2 * 16;
    EACH(n, Step / 8) fill(out[n], 0.0f);
    EACH(k, Width / 16) {
        u32 a[4], b[4];
        load_matrices<false>(a, left + 32 * k);
        EACH(n, Step / 16) {
            load_matrices<false>(b, right + 16 * n * other.PITCH + 32 * k);
            Cores<T>::mma(out[2 * n], a, b[0], b[1]);
            Cores<T>::mma(out[2 * n + 1], a, b[2], b[3]);
        }
    }
}

// Rounds `weights` and adds their product with `other` to `sums`.
template <class T, int Step, int Width>
DEVICE void add_product(Fragment<Width>& sums, const Fragment<Step>& weights, Tile<T, Step, Width> other) {
    const u32 right = other.address + threadIdx.x % 16 * other.PITCH + threadIdx.x % 32 / 16 * 16;
    EACH(k, Step / 16) {
        u32 a[4], b[4];
        EACH(j, 4) a[j] = Cores<T>::pack(weights[2 * k + j / 2][j % 2 * 2], weights[2 * k + j / 2][j % 2 * 2 + 1]);
        EACH(n, Width / 16) {
            load_matrices<true>(b, right + 16 * k * other.PITCH + 32 * n);
            Cores<T>::mma(sums[2 * n], a, b[0], b[1]);
            Cores<T>::mma(sums[2 * n + 1], a, b[2], b[3]);
        }
    }
}

template <int N> DEVICE void scale_rows(float (&sums)[N][4], const float (&factors)[2]) {
    EACH(n, N) EACH(i, 4) sums[n][i] *= factors[i / 2];
}

// The keys that some query of a block sees, and those that all of them see unmasked.
struct Reach {
    int start, end, plain_start, plain_end;

    DEVICE bool meets(int first, int count) const { return start < first + count && first < end; }
    DEVICE bool is_plain(int first, int count) const { return plain_start <= first && first + count <= plain_end; }

    // From what each thread's two rows see. The whole block must call it.
    static DEVICE Reach of(const int (&start)[2], const int (&end)[2], const bool (&plain)[2]) {
        int most[] = {-min(start[0], start[1]), max(end[0], end[1]), max(start[0], start[1]),
                      plain[0] && plain[1] ? -min(end[0], end[1]) : 0};
        join_lanes<Max, THREADS, 1>(most);
        return {-most[0], most[1], most[2], -most[3]};
    }
};

// The values that the queries' kernel left for each query, `Count` rows of `Step` in shared memory.
template <int Count, int Step> struct RowValues {
    int offset;

    DEVICE void fetch(const float* values, u64 pitch, int first) const {
        for (u32 word = threadIdx.x; word < Count * Step / 4; word += THREADS) {
            const float* from = values + word / (Step / 4) * pitch + first + word % (Step / 4) * 4;
            copy_async(tile_address(offset) + 16 * word, from, true);
        }
    }

    DEVICE float get(int index, int query) const { return ((const float*)tiles)[offset / 4 + index * Step + query]; }
};

// Calls `work(first, stage)` for each tile in `start..end` that is `wanted`. Meanwhile `fetch` fills the other stage.
template <int Step, class Wanted, class Fetch, class Work>
DEVICE void sweep(int start, int end, Wanted wanted, Fetch fetch, Work work) {
    const auto from = [&](int first) {
        while (first < end && !wanted(first)) first += Step;
        return first;
    };
    int first = from(start / Step * Step);
    if (first < end) fetch(first, 0);
#pragma unroll 1
    for (int stage = 0; first < end; stage ^= 1) {
        const int next = from(first + Step);
        await_copies();
        if (next < end) fetch(next, stage ^ 1);
        work(first, stage);
        first = next;
    }
    await_copies();
}
