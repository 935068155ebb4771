// The argument of every transfer kernel, and the two ways in which threads share its elements.
// `src/plan/launch.rs` writes the same structs.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// On the host one thread does a whole block's work, and so needs no barrier.
#ifdef __CUDA_ARCH__
constexpr u32 THREADS = 256;
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
constexpr u32 THREADS = 1;
#define UNROLL
#define ROLLED
#endif

#define INLINE static __device__ __forceinline__
#define EACH(k, count) UNROLL for (u32 k = 0; k < (count); k++)
#define KERNEL(name, blocks) \
    extern "C" __global__ void __launch_bounds__(256, blocks) name(const __grid_constant__ Walk walk)

constexpr u32 SOURCE = 0, DESTINATION = 1;
constexpr u32 TILE_BITS = 12;

struct Axis {
    u64 len;
    // An index divided by `len` is the high word of its product with `magic`, shifted.
    u64 magic, shift;
    // In bytes, for each side.
    i64 strides[2];
};

struct Walk {
    u64 starts[2];
    // Of items: elements, groups of them, or tiles.
    u64 count;
    // The elements along the first two axes, and their strides within a tile.
    u64 tiled_lens[2];
    i64 tiled_strides[2][2];
    u32 rank;
    // The bytes of an element.
    u32 sizes[2];
    u32 types[2];
    u32 saturates;
    // Whether elements lie at multiples of their size.
    u32 is_aligned;
    // The elements that follow the last whole group.
    u32 tail;
    // A tile has two to this power of elements along the first axis.
    u32 tile_bits;
    u32 unused;
    // The fastest first.
    Axis axes[9];
};

template <class T, u32 N> struct alignas(sizeof(T) * N) Group {
    T at[N];
};

// Takes the axis' coordinate out of `index`.
INLINE u64 peel(const Axis &axis, u64 &index) {
    u64 rest = axis.len == 1 ? index : __umul64hi(index, axis.magic) >> axis.shift;
    u64 coordinate = index - rest * axis.len;
    index = rest;
    return coordinate;
}

// Moves the addresses by the coordinates that each index has on the axes from `first` on.
template <u32 N> INLINE void locate(const Walk &walk, u32 first, u64 (&index)[N], u64 (&at)[2][N]) {
    ROLLED for (u32 number = first; number < walk.rank; number++) {
        const Axis &axis = walk.axes[number];
        u64 coordinate[N];
        if (number + 1 == walk.rank) {
            EACH(k, N) coordinate[k] = index[k];
        } else {
            EACH(k, N) coordinate[k] = peel(axis, index[k]);
        }
        EACH(side, 2) EACH(k, N) at[side][k] += coordinate[k] * axis.strides[side];
    }
}

// Gives `body` the addresses of N items at a time, and how many of them are real. The others repeat
// the last item, so that all can be loaded at once.
template <u32 N, class Body> INLINE void for_items(const Walk &walk, Body body) {
    if (threadIdx.x >= THREADS) return;
    u64 first = u64(blockIdx.x) * N * THREADS + threadIdx.x;
    ROLLED for (; first < walk.count; first += u64(gridDim.x) * N * THREADS) {
        u64 left = walk.count - 1 - first, index[N], at[2][N];
        u32 last = left < N * THREADS ? u32(left) : N * THREADS - 1;
        EACH(k, N) index[k] = first + (k * THREADS < last ? k * THREADS : last);
        EACH(side, 2) EACH(k, N) at[side][k] = walk.starts[side];
        locate(walk, 0, index, at);
        body(at[SOURCE], at[DESTINATION], last / THREADS + 1);
    }
}

// Calls `body` with a zero of the unsigned type that has `size` bytes, and no more than `Word`.
template <class Word, class Body> INLINE void with_size(u32 size, Body body) {
    if (size == 4) {
        body(u32());
    } else if (size == 2) {
        body(u16());
    } else if (sizeof(Word) == 4 || size == 1) {
        body(u8());
    } else {
        body(Word());
    }
}

// Reads each tile along the first axis, has `change` go over N elements at a time, and writes the tile
// along the second axis. Both sides' accesses are then contiguous across a warp.
template <class Word, u32 N, class Change> INLINE void for_tiles(const Walk &walk, Change change) {
    constexpr u32 TILE = 1 << TILE_BITS;
    __shared__ Word tile[TILE + TILE / 32];
    if (threadIdx.x >= THREADS) return;
    const u32 bits[2] = {walk.tile_bits, TILE_BITS - walk.tile_bits};
    // A gap after each row, or each 32 words, puts the elements of a column in different banks.
    auto padded = [&](u32 place) { return place + (place >> (bits[0] > 5 ? bits[0] : 5)); };

    ROLLED for (u64 number = blockIdx.x; number < walk.count; number += gridDim.x) {
        u64 index[1] = {number}, at[2][1] = {{walk.starts[SOURCE]}, {walk.starts[DESTINATION]}};
        u32 lens[2];
        EACH(axis, 2) {
            u64 coordinate = peel(walk.axes[axis], index[0]);
            u64 left = walk.tiled_lens[axis] - (coordinate << bits[axis]);
            lens[axis] = left < TILE ? u32(left) : TILE;
            EACH(side, 2) at[side][0] += coordinate * walk.axes[axis].strides[side];
        }
        locate(walk, 2, index, at);

        // A place is the thread's number plus a part that all threads share. The two have no bit in
        // common, so coordinates and addresses add up, and the thread's part is worked out once.
        auto visit = [&](u32 side, u32 round, auto body) {
            u32 fast = side, slow = 1 - side, mask = (1 << bits[fast]) - 1;
            auto offset = [&](u32 place) {
                return (place & mask) * walk.tiled_strides[fast][side] +
                       (place >> bits[fast]) * walk.tiled_strides[slow][side];
            };
            auto word = [&](u32 place) {
                return padded(side == SOURCE ? place : (place & mask) << bits[0] | place >> bits[1]);
            };
            u32 own = threadIdx.x;
            int room[2] = {int(lens[fast] - (own & mask)), int(lens[slow] - (own >> bits[fast]))};
            u64 start = at[side][0] + offset(own);
            EACH(k, N) {
                u32 place = round + k * THREADS;
                bool is_real = int(place & mask) < room[0] && int(place >> bits[fast]) < room[1];
                body(k, is_real, start + offset(place), tile[word(own) + word(place)]);
            }
        };
        ROLLED for (u32 round = 0; round < TILE; round += N * THREADS) {
            Word values[N];
            with_size<Word>(walk.sizes[SOURCE], [&](auto zero) {
                visit(SOURCE, round, [&](u32 k, bool is_real, u64 address, Word &) {
                    values[k] = is_real ? *(const decltype(zero) *)address : 0;
                });
            });
            change(values);
            visit(SOURCE, round, [&](u32 k, bool, u64, Word &word) { word = values[k]; });
        }
        __syncthreads();
        ROLLED for (u32 round = 0; round < TILE; round += N * THREADS) {
            with_size<Word>(walk.sizes[DESTINATION], [&](auto zero) {
                visit(DESTINATION, round, [&](u32, bool is_real, u64 address, Word &word) {
                    if (is_real) *(decltype(zero) *)address = word;
                });
            });
        }
        __syncthreads();
    }
}
