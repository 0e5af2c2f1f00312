// The kernels of a library's trial; `trial.rs` gives their arguments.

// Fills `arg[1]` elements with -3/4, -1/4, 1/4 and 3/4. No product is zero, and sums are exact in fp32 up to 2^20.
template <class T, int Seed> DEVICE void generate(const u64* arg) {
    const u64 index = thread_index<u64>();
    if (index >= arg[1]) return;
    const int choice = mix64(index + (Seed + 1) * 0x9e3779b97f4a7c15ull) >> 62;
    global<T>(arg[0])[index] = narrow<T>(choice * 0.5f - 0.75f);
}

// Sets a flag if one of `arg[1]` elements is still a NaN.
template <class T> DEVICE void scan(const u64* arg) {
    const u64 index = thread_index<u64>();
    if (index >= arg[1]) return;
    const float value = widen(global<T>(arg[0])[index]);
    if (value != value) *global<u8>(arg[2]) = 1;
}

template <class T> DEVICE bool differs(T found, float sum) { return widen(found) != widen(narrow<T>(sum)); }

// A block is one warp, which computes one element of the result and flags it if the library's differs.
// `Reference(numbers).share(element, lane, a, b, c)` sums every 32nd of that element's terms.
template <class Reference, class A, class B, class C> DEVICE void compare(const u64* arg) {
    const A* a = global<A>(arg[0]);
    const B* b = global<B>(arg[1]);
    const C* c = global<C>(arg[2]);
    const u64 written = arg[3], element = global<u64>(arg[4])[blockIdx.x];
    float sum[] = {Reference(arg + 6).share(element, threadIdx.x, a, b, c)};
    join_lanes<Sum, 32, 1>(sum);
    if (threadIdx.x > 0) return;
    global<u8>(arg[5])[blockIdx.x] = written == 0   ? differs(a[element], sum[0])
                                     : written == 1 ? differs(b[element], sum[0])
                                                    : differs(c[element], sum[0]);
}
