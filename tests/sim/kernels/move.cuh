// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Copies any layout, in aligned units of 1, 2, 4, 8 or 16 bytes.
#pragma once

#include "walk.cuh"

template <u32 AXES> INLINE void move_units(const WalkOf<AXES> &walk) {
    for_items<4>(walk, [&](u64(&from)[4], u64(&to)[4], u32 count) {
        auto move = [&](auto zero) {
            decltype(zero) units[4];
            EACH(k, 4) units[k] = *(const decltype(zero) *)from[k];
            EACH(k, 4) if (k < count) *(decltype(zero) *)to[k] = units[k];
        };
        walk.sizes[SOURCE] == 16 ? move(Group<u32, 4>()) : with_size<u64>(walk.sizes[SOURCE], move);
    });
}
