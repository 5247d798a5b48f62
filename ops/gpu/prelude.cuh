// NumPy's elementwise functions, under NumPy's names, for the generated kernels.
//
// It includes nothing, so that a kernel compiles in a few tens of milliseconds. It is compiled
// without contraction or flushing, so an op gives the same bits whatever it is fused with.

namespace nd {

#define FUNCTION template <class T> __device__ inline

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
struct float16 { uint16 bits; };
template <class T> struct complex { T real, imag; };
using complex64 = complex<float>;
using complex128 = complex<double>;

// Neighbouring elements, which one instruction loads or stores.
template <class T, int width> struct alignas(sizeof(T) * width) Pack { T lanes[width]; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_complex = is_same<T, complex64> || is_same<T, complex128>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

// Conversions. As in NumPy, float16 is computed in float32, and rounded after each op.

__device__ inline float widen(float16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
__device__ inline float16 narrow(double x) {
    float16 half;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half.bits) : "d"(x));
    return half;
}
__device__ inline float16 narrow(float x) { return narrow(double(x)); }
__device__ inline bool narrow(bool x) { return x; }

// C leaves a float outside the integer's range undefined. This is what x86 gives.
FUNCTION T to_integer(double x) {
    constexpr double two_31 = 2147483648.0, two_63 = 9223372036854775808.0;
    constexpr uint64 top = 1ULL << 63;
    if constexpr (is_same<T, uint64>) {
        if (x >= two_63) return x < 2 * two_63 ? uint64(x) : 0;
    }
    if constexpr (sizeof(T) == 8 || is_same<T, uint32>) {
        return x >= -two_63 && x < two_63 ? T(int64(x)) : T(top);
    } else {
        return x > -two_31 - 1 && x < two_31 ? T(int32(x)) : T(1U << 31);
    }
}

template <class To, class T> __device__ inline To cast(T x) {
    if constexpr (is_same<To, T>) return x;
    else if constexpr (is_same<T, float16>) return cast<To>(widen(x));
    else if constexpr (is_complex<T> && is_same<To, bool>) return x.real != 0 || x.imag != 0;
    else if constexpr (is_complex<T> && is_complex<To>) {
        return To{decltype(To::real)(x.real), decltype(To::real)(x.imag)};
    }
    else if constexpr (is_complex<T>) return cast<To>(x.real);
    else if constexpr (is_complex<To>) return To{decltype(To::real)(x), 0};
    else if constexpr (is_same<To, float16>) return narrow(double(x));
    else if constexpr (is_float<T> && !is_float<To> && !is_same<To, bool>) return to_integer<To>(x);
    else return To(x);
}

// Arithmetic. Integers wrap around, which C promises only for unsigned ones.

FUNCTION auto wrapping(T x) {
    if constexpr (is_float<T>) return x;
    else if constexpr (sizeof(T) == 8) return uint64(x);
    else return uint32(x);
}
FUNCTION bool is_negative(T x) {
    if constexpr (is_signed<T>) return x < 0;
    else return false;
}

FUNCTION T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
FUNCTION T subtract(T a, T b) { return T(wrapping(a) - wrapping(b)); }
FUNCTION T multiply(T a, T b) { return T(wrapping(a) * wrapping(b)); }
FUNCTION T divide(T a, T b) { return a / b; }
FUNCTION T negative(T x) { return T(-wrapping(x)); }
FUNCTION T conjugate(T x) { return x; }
FUNCTION T absolute(T x) {
    if constexpr (is_float<T>) return ::fabs(x);
    else return is_negative(x) ? negative(x) : x;
}
FUNCTION T reciprocal(T x) {
    if constexpr (is_float<T>) return 1 / x;
    else return cast<T>(1.0 / x);
}
FUNCTION T sign(T x) { return x > 0 ? T(1) : is_negative(x) ? T(-1) : x == 0 ? T(0) : x; }

FUNCTION T remainder(T a, T b) {
    T rest;
    if constexpr (is_float<T>) {
        rest = ::fmod(a, b);
        if (rest == 0) return ::copysign(T(0), b);
    } else {
        if (b == 0 || (is_signed<T> && b == T(-1)) || (rest = a % b) == 0) return 0;
    }
    return is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
}
FUNCTION T floor_divide(T a, T b) {
    if constexpr (is_float<T>) {
        if (b == 0) return a / b;
        const T rest = ::fmod(a, b);
        const T quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
        if (quotient == 0) return ::copysign(T(0), a / b);
        const T below = ::floor(quotient);  // The quotient is whole, but for rounding.
        return quotient - below > T(0.5) ? below + 1 : below;
    } else {
        if (b == 0) return 0;
        if (is_signed<T> && b == T(-1)) return negative(a);
        return T(a / b - (a % b != 0 && is_negative(a) != is_negative(b)));
    }
}
FUNCTION T power(T base, T exponent) {
    if constexpr (is_float<T>) {
        return T(::pow(double(base), double(exponent)));  // powf is off even for 3 ** 3.
    } else {
        T result = 1;
        for (; exponent > 0; exponent >>= 1, base = multiply(base, base)) {
            if (exponent & 1) result = multiply(result, base);
        }
        return result;
    }
}

#define ROUNDING(name) \
    FUNCTION T name(T x) { if constexpr (is_float<T>) return ::name(x); else return x; }
ROUNDING(floor) ROUNDING(ceil) ROUNDING(trunc) ROUNDING(rint)

#define UNARY(name, function) FUNCTION T name(T x) { return ::function(x); }
UNARY(sqrt, sqrt) UNARY(exp, exp) UNARY(exp2, exp2) UNARY(expm1, expm1)
UNARY(log, log) UNARY(log2, log2) UNARY(log10, log10) UNARY(log1p, log1p)
UNARY(sin, sin) UNARY(cos, cos) UNARY(tan, tan)
UNARY(sinh, sinh) UNARY(cosh, cosh) UNARY(tanh, tanh)
UNARY(arcsin, asin) UNARY(arccos, acos) UNARY(arctan, atan)
UNARY(arcsinh, asinh) UNARY(arccosh, acosh) UNARY(arctanh, atanh)

FUNCTION T arctan2(T a, T b) { return ::atan2(a, b); }
FUNCTION T hypot(T a, T b) { return ::hypot(a, b); }
FUNCTION T copysign(T a, T b) { return ::copysign(a, b); }
FUNCTION T logaddexp(T a, T b) {
    if (a == b) return a + T(0.693147180559945309417);  // even if both are infinite
    return (a > b ? a : b) + log1p(exp(-absolute(a - b)));
}

// Tests and comparisons. NumPy compares an int64 with a uint64 exactly.

FUNCTION bool isnan(T x) { return x != x; }
FUNCTION bool isfinite(T x) { return subtract(x, x) == 0; }
FUNCTION bool isinf(T x) { return !isfinite(x) && !isnan(x); }
FUNCTION bool signbit(T x) { return ::copysign(T(1), x) < 0; }

#define COMPARISON(name, symbol) \
    FUNCTION bool name(T a, T b) { return a symbol b; } \
    __device__ inline bool name(int64 a, uint64 b) { return a < 0 ? 0 symbol 1 : uint64(a) symbol b; } \
    __device__ inline bool name(uint64 a, int64 b) { return b < 0 ? 1 symbol 0 : a symbol uint64(b); }
COMPARISON(equal, ==) COMPARISON(not_equal, !=)
COMPARISON(less, <) COMPARISON(less_equal, <=)
COMPARISON(greater, >) COMPARISON(greater_equal, >=)

FUNCTION T maximum(T a, T b) { return a > b || isnan(a) ? a : b; }
FUNCTION T minimum(T a, T b) { return a < b || isnan(a) ? a : b; }
FUNCTION bool is_new_maximum(T x, T best) { return !isnan(best) && (x > best || isnan(x)); }
FUNCTION bool is_new_minimum(T x, T best) { return !isnan(best) && (x < best || isnan(x)); }
FUNCTION T clip(T x, T low, T high) { return minimum(maximum(x, low), high); }

// Bits and truth.

FUNCTION T bitwise_and(T a, T b) { return T(a & b); }
FUNCTION T bitwise_or(T a, T b) { return T(a | b); }
FUNCTION T bitwise_xor(T a, T b) { return T(a ^ b); }
FUNCTION T invert(T x) { return T(~x); }
__device__ inline bool invert(bool x) { return !x; }
FUNCTION T left_shift(T x, T bits) { return uint64(bits) < 8 * sizeof(T) ? T(wrapping(x) << bits) : 0; }
FUNCTION T right_shift(T x, T bits) {
    return uint64(bits) < 8 * sizeof(T) ? T(x >> bits) : T(is_negative(x) ? -1 : 0);
}
FUNCTION bool logical_and(T a, T b) { return cast<bool>(a) && cast<bool>(b); }
FUNCTION bool logical_or(T a, T b) { return cast<bool>(a) || cast<bool>(b); }
FUNCTION bool logical_xor(T a, T b) { return cast<bool>(a) != cast<bool>(b); }
FUNCTION bool logical_not(T x) { return !cast<bool>(x); }

// Complex numbers.

FUNCTION complex<T> add(complex<T> a, complex<T> b) { return {a.real + b.real, a.imag + b.imag}; }
FUNCTION complex<T> subtract(complex<T> a, complex<T> b) { return {a.real - b.real, a.imag - b.imag}; }
FUNCTION complex<T> multiply(complex<T> a, complex<T> b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
FUNCTION complex<T> divide(complex<T> a, complex<T> b) {  // Smith's method, which does not overflow
    if (b.real == 0 && b.imag == 0) return {a.real / absolute(b.real), a.imag / absolute(b.imag)};
    if (absolute(b.real) >= absolute(b.imag)) {
        const T ratio = b.imag / b.real, scale = 1 / (b.real + b.imag * ratio);
        return {(a.real + a.imag * ratio) * scale, (a.imag - a.real * ratio) * scale};
    }
    const T ratio = b.real / b.imag, scale = 1 / (b.imag + b.real * ratio);
    return {(a.real * ratio + a.imag) * scale, (a.imag * ratio - a.real) * scale};
}
FUNCTION complex<T> negative(complex<T> x) { return {-x.real, -x.imag}; }
FUNCTION complex<T> conjugate(complex<T> x) { return {x.real, -x.imag}; }
FUNCTION T absolute(complex<T> x) { return hypot(x.real, x.imag); }
FUNCTION bool equal(complex<T> a, complex<T> b) { return a.real == b.real && a.imag == b.imag; }
FUNCTION bool not_equal(complex<T> a, complex<T> b) { return !equal(a, b); }

// For every dtype.

FUNCTION T square(T x) { return multiply(x, x); }
FUNCTION T positive(T x) { return x; }
FUNCTION T copy(T x) { return x; }
FUNCTION T astype(T x) { return x; }
FUNCTION T full(T x) { return x; }
FUNCTION T where(bool condition, T a, T b) { return condition ? a : b; }

// Where Python's own numbers raise, or outgrow an int64.

__device__ inline bool add_overflows(int64 a, int64 b) {
    return ((a ^ add(a, b)) & (b ^ add(a, b))) < 0;
}
__device__ inline bool subtract_overflows(int64 a, int64 b) {
    return ((a ^ b) & (a ^ subtract(a, b))) < 0;
}
__device__ inline bool multiply_overflows(int64 a, int64 b) {
    return b == -1 ? subtract_overflows(0, a) : b != 0 && multiply(a, b) / b != a;
}

}  // namespace nd
