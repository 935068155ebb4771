// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// The floats that are narrower than `float`, to and from it: in software, and by the instructions that
// the target has. The software is the same as the host's.
#pragma once

#include "walk.cuh"

template <u32 EXPONENT_BITS, u32 FRACTION_BITS, bool HAS_INFINITY> struct Software {
    static constexpr u32 SIGN_BIT = EXPONENT_BITS + FRACTION_BITS, SHIFT = 23 - FRACTION_BITS;
    static constexpr u32 NOT_A_NUMBER = (1 << SIGN_BIT) - 1;
    // The first code that is not finite.
    static constexpr u32 LIMIT = NOT_A_NUMBER - (HAS_INFINITY ? (1 << FRACTION_BITS) - 1 : 0);
    static constexpr u32 REBIAS = 128 - (1 << (EXPONENT_BITS - 1));
    // The float whose last place is worth the smallest subnormal.
    static constexpr u32 ANCHOR = (REBIAS + 1 + SHIFT) << 23;

    INLINE float decode(u32 bits) {
        if (REBIAS == 0) return __uint_as_float(bits << SHIFT);
        u32 code = bits & NOT_A_NUMBER;
        u32 subnormal = __float_as_uint(__uint_as_float(ANCHOR + code) - __uint_as_float(ANCHOR));
        u32 finite = code >> FRACTION_BITS ? (code << SHIFT) + (REBIAS << 23) : subnormal;
        u32 other = HAS_INFINITY && code == LIMIT ? 0x7f800000 : 0x7fffffff;
        return __uint_as_float((code < LIMIT ? finite : other) | bits >> SIGN_BIT << 31);
    }

    INLINE u32 encode_one(float value, bool saturates) {
        u32 bits = __float_as_uint(value) & 0x7fffffff, most = LIMIT - saturates;
        u32 code = (bits + (1 << (SHIFT - 1)) - 1 + (bits >> SHIFT & 1) - (REBIAS << 23)) >> SHIFT;
        if (REBIAS != 0 && bits >> 23 <= REBIAS)
            code = __float_as_uint(__uint_as_float(bits) + __uint_as_float(ANCHOR)) - ANCHOR;
        code = code < most ? code : most;
        bool is_nan = value != value || (!HAS_INFINITY && code == NOT_A_NUMBER);
        return is_nan ? NOT_A_NUMBER : code | __float_as_uint(value) >> 31 << SIGN_BIT;
    }

    // Two codes side by side, the first in the low bits.
    INLINE u32 encode(float first, float second, bool saturates) {
        return encode_one(first, saturates) | encode_one(second, saturates) << (SIGN_BIT + 1);
    }
};

#ifndef __CUDA_ARCH__
typedef Software<5, 10, true> Half;
#else
struct Half : Software<5, 10, true> {
    INLINE float decode(u32 bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
        return value;
    }

    INLINE u32 encode(float first, float second, bool) {
        u32 pair;
        asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
            : "=r"(pair) : "f"(first), "f"(second));
        return pair;
    }
};
#endif

#if __CUDA_ARCH__ < 890
typedef Software<8, 7, true> Brain;
typedef Software<4, 3, false> E4m3;
typedef Software<5, 2, true> E5m2;
#else
struct Brain : Software<8, 7, true> {
    INLINE u32 encode(float first, float second, bool) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
        return pair;
    }
};

// The instructions for 8-bit floats always saturate. Otherwise what rounds past the largest finite
// value takes the code after that one.
struct E4m3 : Software<4, 3, false> {
    INLINE float decode(u32 bits) {
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(bits)));
        return Half::decode(halves);
    }

    INLINE u32 encode(float first, float second, bool saturates) {
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
        if (saturates) return pair;
        return (fabsf(first) > 464.0f ? 0x7f : pair & 0xff) |
               (fabsf(second) > 464.0f ? 0x7f00 : pair & 0xff00);
    }
};

struct E5m2 : Software<5, 2, true> {
    INLINE float decode(u32 bits) { return Half::decode(bits << 8); }

    INLINE u32 encode(float first, float second, bool saturates) {
        u16 pair;
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
        if (saturates) return pair;
        return pair + (fabsf(first) >= 61440.0f) + (fabsf(second) >= 61440.0f ? 0x100 : 0);
    }
};
#endif
