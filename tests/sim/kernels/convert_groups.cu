// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Converts aligned groups of four neighbours, between the types of up to four bytes.

#include "convert.cuh"

// The binary logarithm of the groups in a tile, and the groups that a thread has in flight.
constexpr u32 BITS = 10, GROUPS = 4;

// Narrow types need all the threads that a processor can hold, to have enough bytes in flight. The
// software forms would spill.
#if __CUDA_ARCH__ >= 890
constexpr u32 REGISTERS = 32;
#else
constexpr u32 REGISTERS = 64;
#endif

// Of a walk that has one row.
INLINE void convert_tail(const Walk &walk) {
    ROLLED for (u32 index = threadIdx.x; index < walk.tail; index += THREADS) {
        auto address = [&](u32 side) {
            return walk.starts[side] + (4 * walk.tiled_lens[0] + index) * walk.sizes[side];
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

INLINE void convert_groups(const Walk &walk, const Tile<BITS> &tile, u32 first) {
    u32 words[4 * GROUPS];
    with_size<u32>(walk.sizes[SOURCE], [&](auto zero) {
        // Whole words, so that a group is one load whatever its type.
        constexpr u32 SIZE = sizeof zero;
        Group<u32, SIZE> groups[GROUPS] = {};
        tile.visit<GROUPS>(SOURCE, 0, first, [&](u32 k, bool is_real, u64 address) {
            if (is_real) groups[k] = *(const Group<u32, SIZE> *)address;
        });
        EACH(k, GROUPS) EACH(n, 4) {
            words[4 * k + n] = decltype(zero)(groups[k].at[n * SIZE / 4] >> n * SIZE % 4 * 8);
        }
    });
    convert(walk, words);
    with_size<u32>(walk.sizes[DESTINATION], [&](auto zero) {
        tile.visit<GROUPS>(DESTINATION, 0, first, [&](u32 k, bool is_real, u64 address) {
            Group<decltype(zero), 4> group;
            EACH(n, 4) group.at[n] = words[4 * k + n];
            if (is_real) *(Group<decltype(zero), 4> *)address = group;
        });
    });
}

KERNEL(cuda_graph_convert_groups, REGISTERS) {
    for_tiles<BITS>(walk, [&](const Tile<BITS> &tile) {
        ROLLED for (u32 first = 0; first < 1 << BITS; first += GROUPS * THREADS)
            convert_groups(walk, tile, first);
    });
    if (blockIdx.x == 0 && threadIdx.x < THREADS) convert_tail(walk);
}
