// The formats below 16 bits. `ir/narrow.rs` defines them. A code is a whole number in a float.

template <int Mantissa, int MinExponent, int Largest, u32 Sign> struct Narrow {
    static DEVICE float power_of_two(int exponent) { return __uint_as_float((u32)(exponent + 127) << 23); }
    static DEVICE float saturated(float x) { return minimum(fabs(x), (float)Largest); }

    // A number whose last bit is worth that of the magnitude in the format.
    static DEVICE float carrier(float size) {
        const float binade = __uint_as_float(__float_as_uint(size) & 0x7f800000u);
        return maximum(binade, power_of_two(MinExponent)) * power_of_two(23 - Mantissa);
    }

    static DEVICE float round(float x) {
        const float size = saturated(x), carry = carrier(size);
        return __uint_as_float(__float_as_uint(size + carry - carry) | __float_as_uint(x) & 0x80000000u);
    }

    static DEVICE float encode(float x) {
        const float size = saturated(x), carry = carrier(size);
        const u32 steps = __float_as_uint(size + carry) - __float_as_uint(carry);
        const u32 binades = (__float_as_uint(carry) >> 23) - (MinExponent + 150 - Mantissa);
        return x != x ? Sign - 1 : steps + (binades << Mantissa) + (__float_as_uint(x) >> 31) * Sign;
    }

    static DEVICE float decode(float code) {
        const u32 bits = (u32)code, rest = bits & Sign - 1;
        const float size = rest >> Mantissa == 0 ? rest * power_of_two(MinExponent - Mantissa)
                                                 : __uint_as_float(rest + (MinExponent + 126 << Mantissa) << 23 - Mantissa);
        // What lies beyond the largest number keeps its fraction, which tells an infinity from a NaN.
        return __uint_as_float(__float_as_uint(size) | (size > Largest ? 0x7f800000u : 0) | (bits & Sign ? 0x80000000u : 0));
    }
};

typedef Narrow<3, -6, 448, 0x80> E4M3;
typedef Narrow<2, -14, 57344, 0x80> E5M2;
typedef Narrow<1, 0, 6, 0x8> E2M1;

// It rounds up. Its least number is subnormal in fp32, and its NaN has the same fraction.
struct E8M0 {
    static DEVICE float encode(float x) {
        const u32 size = __float_as_uint(fabs(x));
        return x != x ? 255 : size <= 0x400000u ? 0 : min(size + 0x7fffffu >> 23, 254u);
    }

    static DEVICE float decode(float code) {
        return __uint_as_float((u32)code << 23 | (code == 0 || code == 255 ? 0x400000u : 0));
    }

    static DEVICE float round(float x) { return decode(encode(x)); }
};

// A byte of an fp8 matrix, for the trial of a library.
template <class Format> struct Code { u8 bits; };
template <class Format> DEVICE float widen(Code<Format> x) { return Format::decode(x.bits); }
template <> DEVICE Code<E4M3> narrow<Code<E4M3>>(float x) { return {(u8)E4M3::encode(x)}; }
template <> DEVICE Code<E5M2> narrow<Code<E5M2>>(float x) { return {(u8)E5M2::encode(x)}; }

// `c = a x transpose(b)`, under scales whose product is 2.
struct Fp8Reference {
    const u64 n, k;
    DEVICE Fp8Reference(const u64* numbers) : n(numbers[0]), k(numbers[1]) {}

    template <class A, class B, class C> DEVICE float share(u64 element, u32 lane, const A* a, const B* b, const C*) const {
        float sum = 0;
        for (u64 term = lane; term < k; term += 32) sum += widen(a[element / n * k + term]) * widen(b[element % n * k + term]);
        return 2 * sum;
    }
};
