// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Converts between any two element types, by the same rules as the host.
//
// The types are arguments, so that one small kernel serves every pair. All threads take the same
// branches, once for a number of elements. As on the host, a narrow float is written by way of a `float`
// that is rounded to odd.
#pragma once

#include "narrow.cuh"

// As `ElementType` orders them.
enum Type : u32 { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64 };

INLINE bool is_signed(u32 type) { return type >= I8 && type <= I64; }

INLINE u32 leading_zeros(u32 word) { return __clz(word); }

INLINE u32 leading_zeros(u64 word) { return __clzll(word); }

// Keeps the 24 bits that a `float` has, and sets the last of them if any other was set.
template <class Word> INLINE Word to_odd(Word magnitude) {
    Word rest = ~Word(0) >> 24 >> leading_zeros(magnitude | 1);
    return (magnitude | ((magnitude & rest) + rest)) & ~rest;
}

INLINE float to_odd_float(double value) {
    float nearest = value;
    bool is_larger = fabs(double(nearest)) > fabs(value);
    bool is_smaller = fabs(double(nearest)) < fabs(value);
    return __uint_as_float((__float_as_uint(nearest) - is_larger) | (is_larger || is_smaller));
}

template <class Word, class Real, u32 N, u32 AXES>
INLINE void write_integers(const WalkOf<AXES> &walk, const Real (&values)[N], Word (&words)[N]) {
    if (walk.types[DESTINATION] == BOOL) {
        EACH(k, N) words[k] = values[k] != 0;
        return;
    }
    bool has_sign = is_signed(walk.types[DESTINATION]);
    u32 bits = 8 * walk.sizes[DESTINATION] - has_sign;
    Word most = ~Word(0) >> (8 * sizeof(Word) - bits);
    Real bound = __uint_as_float((127 + bits) << 23);
    EACH(k, N) {
        Real value = values[k], size = value < 0 ? -value : value;
        Word whole = size < bound ? Word(size) : 0;
        Word if_negative = !has_sign ? 0 : size < bound ? -whole : ~most;
        words[k] = value < 0 ? if_negative : value >= bound ? most : whole;
    }
}

template <class Format, class Word, u32 N>
INLINE void write_narrow(const float (&values)[N], Word (&words)[N], bool saturates) {
    EACH(k, N / 2) {
        words[2 * k] = Format::encode(values[2 * k], values[2 * k + 1], saturates);
        words[2 * k + 1] = u32(words[2 * k]) >> (Format::SIGN_BIT + 1);
    }
}

// Each word comes with an element in its low bits and zeros above, and leaves with anything above.
// A `Word` of four bytes serves the types of up to four, and N is even.
template <class Word, u32 N, u32 AXES>
INLINE void convert(const WalkOf<AXES> &walk, Word (&words)[N]) {
    constexpr bool IS_WIDE = sizeof(Word) == 8;
    const u32 from = walk.types[SOURCE], to = walk.types[DESTINATION];
    float values[N];
    if (from == BF16) {
        EACH(k, N) values[k] = Brain::decode(words[k]);
    } else if (from == F32) {
        EACH(k, N) values[k] = __uint_as_float(words[k]);
    } else if (from == F16) {
        EACH(k, N) values[k] = Half::decode(words[k]);
    } else if (from == F8E4M3) {
        EACH(k, N) values[k] = E4m3::decode(words[k]);
    } else if (from == F8E5M2) {
        EACH(k, N) values[k] = E5m2::decode(words[k]);
    } else if (IS_WIDE && from == F64) {
        double wide[N];
        EACH(k, N) wide[k] = __longlong_as_double(words[k]);
        if (to <= U64) return write_integers(walk, wide, words);
        EACH(k, N) values[k] = to == F32 ? float(wide[k]) : to_odd_float(wide[k]);
    } else {
        if (from == BOOL || to == BOOL) {
            EACH(k, N) words[k] = words[k] != 0;
        }
        Word sign = is_signed(from) ? Word(1) << (8 * walk.sizes[SOURCE] - 1) : 0;
        EACH(k, N) words[k] = (words[k] ^ sign) - sign;
        if (to <= U64) return;
        EACH(k, N) {
            bool is_negative = words[k] & sign;
            Word size = is_negative ? -words[k] : words[k];
            if (IS_WIDE && to == F64) {
                words[k] = __double_as_longlong(double(size)) | u64(is_negative) << 63;
            }
            float value = to == F32 ? size : to_odd(size);
            values[k] = is_negative ? -value : value;
        }
        if (IS_WIDE && to == F64) return;
    }

    if (to == BF16) {
        write_narrow<Brain>(values, words, false);
    } else if (to == F32) {
        EACH(k, N) words[k] = values[k] != values[k] ? 0x7fffffff : __float_as_uint(values[k]);
    } else if (to == F16) {
        write_narrow<Half>(values, words, false);
    } else if (to == F8E4M3) {
        walk.saturates ? write_narrow<E4m3>(values, words, true)
                       : write_narrow<E4m3>(values, words, false);
    } else if (to == F8E5M2) {
        walk.saturates ? write_narrow<E5m2>(values, words, true)
                       : write_narrow<E5m2>(values, words, false);
    } else if (IS_WIDE && to == F64) {
        EACH(k, N) words[k] = values[k] != values[k] ? ~0ull >> 1 : __double_as_longlong(values[k]);
    } else {
        write_integers(walk, values, words);
    }
}
