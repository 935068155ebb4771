// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Converts single elements: of any types, in any layout, at any address.
#pragma once

#include "convert.cuh"

template <u32 AXES> INLINE void convert_elements(const WalkOf<AXES> &walk) {
    for_items<4>(walk, [&](u64(&from)[4], u64(&to)[4], u32 count) {
        u64 words[4] = {};
        if (walk.is_aligned) {
            with_size<u64>(walk.sizes[SOURCE], [&](auto zero) {
                EACH(k, 4) words[k] = *(const decltype(zero) *)from[k];
            });
        } else {
            ROLLED for (u32 byte = 0; byte < walk.sizes[SOURCE]; byte++)
                EACH(k, 4) words[k] |= u64(((const u8 *)from[k])[byte]) << 8 * byte;
        }
        convert(walk, words);
        if (walk.is_aligned) {
            with_size<u64>(walk.sizes[DESTINATION], [&](auto zero) {
                EACH(k, 4) if (k < count) *(decltype(zero) *)to[k] = words[k];
            });
        } else {
            ROLLED for (u32 byte = 0; byte < walk.sizes[DESTINATION]; byte++)
                EACH(k, 4) if (k < count) ((u8 *)to[k])[byte] = words[k] >> 8 * byte;
        }
    });
}
