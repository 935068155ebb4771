// Converts aligned groups of four neighbours, between the types of up to four bytes.

#include "convert.cuh"

constexpr u32 GROUPS = 4;

// Of a walk that has one axis.
INLINE void convert_tail(const Walk &walk) {
    ROLLED for (u32 index = threadIdx.x; index < walk.tail; index += THREADS) {
        auto address = [&](u32 side) {
            return walk.starts[side] + (4 * walk.count + index) * walk.sizes[side];
        };
        u32 words[2] = {};
        with_size<u32>(walk.sizes[SOURCE], [&](auto zero) {
            words[0] = *(const decltype(zero) *)address(SOURCE);
        });
        convert(walk, words);
        with_size<u32>(walk.sizes[DESTINATION], [&](auto zero) {
            *(decltype(zero) *)address(DESTINATION) = words[0];
        });
    }
}

KERNEL(cuda_graph_convert_groups, 4) {
    for_items<GROUPS>(walk, [&](u64(&from)[GROUPS], u64(&to)[GROUPS], u32 count) {
        u32 words[4 * GROUPS];
        with_size<u32>(walk.sizes[SOURCE], [&](auto zero) {
            // Whole words, so that a group is one load whatever its type.
            constexpr u32 SIZE = sizeof zero;
            Group<u32, SIZE> groups[GROUPS];
            EACH(k, GROUPS) groups[k] = *(const Group<u32, SIZE> *)from[k];
            EACH(k, GROUPS) EACH(n, 4) {
                words[4 * k + n] = decltype(zero)(groups[k].at[n * SIZE / 4] >> n * SIZE % 4 * 8);
            }
        });
        convert(walk, words);
        with_size<u32>(walk.sizes[DESTINATION], [&](auto zero) {
            EACH(k, GROUPS) {
                Group<decltype(zero), 4> group;
                EACH(n, 4) group.at[n] = words[4 * k + n];
                if (k < count) *(Group<decltype(zero), 4> *)to[k] = group;
            }
        });
    });
    if (blockIdx.x == 0 && threadIdx.x < THREADS) convert_tail(walk);
}
