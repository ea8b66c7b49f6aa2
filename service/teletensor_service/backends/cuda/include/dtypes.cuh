// The dtypes, under their own names, and the casts between them.
#pragma once
#include <platform.cuh>

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

// The half types are only stored; arithmetic is done on `widen(x)`.
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

template <class T> struct alignas(2 * sizeof(T)) Complex { T re, im; };
using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;
template <class T> constexpr bool is_complex = is_same<T, complex64> || is_same<T, complex128>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class To, class From> DEVICE To from_bits(From bits) {
    static_assert(sizeof(To) <= sizeof(From));
    To value;
    memcpy(&value, &bits, sizeof(To));
    return value;
}

template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { using Type = uint8; };
template <> struct Unsigned<2> { using Type = uint16; };
template <> struct Unsigned<4> { using Type = uint32; };
template <> struct Unsigned<8> { using Type = uint64; };
template <class T> using Bits = typename Unsigned<sizeof(T)>::Type;
template <class T> constexpr Bits<T> TOP_BIT = Bits<T>(1ull << (8 * sizeof(T) - 1));

template <class T> DEVICE Bits<T> bits_of(T x) { return from_bits<Bits<T>>(x); }

DEVICE double infinity() { return from_bits<double>(0x7ff0000000000000ull); }
DEVICE double not_a_number() { return from_bits<double>(0x7ff8000000000000ull); }

template <class T> DEVICE T greatest() {
    if constexpr (is_float<T>) return T(infinity());
    else return T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> DEVICE T least() {
    if constexpr (is_float<T>) return T(-infinity());
    else if constexpr (is_signed<T>) return T(-greatest<T>() - 1);
    else return T(0);
}

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(float16 x) { return half_bits_to_float(x.bits); }
DEVICE float widen(bfloat16 x) { return from_bits<float>(uint32(x.bits) << 16); }
template <class T> using Wide = decltype(widen(T{}));

DEVICE bfloat16 round_to_bfloat16(float x) {
    uint32 bits = from_bits<uint32>(x);
    if (x != x) return {uint16(bits >> 16 | 0x40)};
    return {uint16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <class Integer, class Float> DEVICE Integer saturate(Float x) {
    if (x != x) return 0;
    // Where the greatest integer is no float it rounds up to a power of two, which is out of range too.
    if (x >= Float(greatest<Integer>())) return greatest<Integer>();
    if (x <= Float(least<Integer>())) return least<Integer>();
    return Integer(x);
}

template <class To, class From> DEVICE To cast(From x) {
    if constexpr (is_same<To, From>) return x;
    else if constexpr (is_half<From>) return cast<To>(widen(x));
    else if constexpr (is_complex<From> && is_same<To, bool>) return x.re != 0 || x.im != 0;
    else if constexpr (is_complex<From>) return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
    else if constexpr (is_complex<To>) return {decltype(To::re)(x), 0};
    else if constexpr (is_same<To, bool>) return x != From(0);
    else if constexpr (is_same<To, float16> && is_same<From, double>) return {to_half_bits(x)};
    else if constexpr (is_same<To, float16>) return {to_half_bits(float(x))};
    else if constexpr (is_same<To, bfloat16>) return round_to_bfloat16(float(x));
    else if constexpr (is_float<From> && !is_float<To>) return saturate<To>(x);
    else return To(x);
}

template <class T> DEVICE T load(int64 address) {
    // Uploaded bytes may hold a true that is not 1.
    if constexpr (is_same<T, bool>) return *reinterpret_cast<const uint8*>(address) != 0;
    else return *reinterpret_cast<const T*>(address);
}

template <class T> DEVICE void store(int64 address, T value) { *reinterpret_cast<T*>(address) = value; }
