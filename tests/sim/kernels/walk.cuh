// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// The argument of every transfer kernel, and the two ways in which threads share its elements.
// The host's planner of copies writes the same structs.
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
#define KERNEL_OF(Argument, name, registers) \
    extern "C" __global__ void __maxnreg__(registers) name(const __grid_constant__ Argument walk)
#define KERNEL(name, registers) KERNEL_OF(Walk, name, registers)

constexpr u32 SOURCE = 0, DESTINATION = 1;

struct Axis {
    u64 len;
    // An index divided by `len` is the high word of its product with `magic`, shifted.
    u64 magic, shift;
    // In bytes, for each side.
    i64 strides[2];
};

template <u32 AXES> struct WalkOf {
    u64 starts[2];
    // Of elements, or of tiles.
    u64 count;
    // The items along the first two axes, and their strides within a tile.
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
    // A tile has two to this power of items along the first axis.
    u32 tile_bits;
    u32 unused;
    // The fastest first.
    Axis axes[AXES];
};

// A launch copies its whole argument, so only `deep.cu` has room for all axes that a view can have.
// An element's bytes can be one more.
typedef WalkOf<9> Walk;
typedef WalkOf<33> DeepWalk;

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
template <u32 N, u32 AXES>
INLINE void locate(const WalkOf<AXES> &walk, u32 first, u64 (&index)[N], u64 (&at)[2][N]) {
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
template <u32 N, u32 AXES, class Body> INLINE void for_items(const WalkOf<AXES> &walk, Body body) {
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

// A block's part of the first two axes. It has room for two to the power of BITS items, at its places.
template <u32 BITS> struct Tile {
    const Walk &walk;
    u64 starts[2];
    // By axis: the bits that a place has for it, and the items that the tile really has along it.
    u32 bits[2], lens[2];

    __device__ __forceinline__ Tile(const Walk &walk, u64 number) : walk(walk) {
        u64 index[1] = {number}, at[2][1] = {{walk.starts[SOURCE]}, {walk.starts[DESTINATION]}};
        EACH(axis, 2) {
            u64 coordinate = peel(walk.axes[axis], index[0]);
            bits[axis] = axis == 0 ? walk.tile_bits : BITS - walk.tile_bits;
            u64 left = walk.tiled_lens[axis] - (coordinate << bits[axis]);
            lens[axis] = left < 1 << BITS ? u32(left) : 1 << BITS;
            EACH(side, 2) at[side][0] += coordinate * walk.axes[axis].strides[side];
        }
        locate(walk, 2, index, at);
        EACH(side, 2) starts[side] = at[side][0];
    }

    // Gives `body` this thread's N places from `first` on, which count up along the axis `fast`.
    //
    // A place is the thread's number plus a part that all threads share. The two have no bit in common,
    // so their coordinates and addresses add up, and the thread's own part is worked out once.
    template <u32 N, class Body>
    __device__ __forceinline__ void visit(u32 side, u32 fast, u32 first, Body body) const {
        const u32 slow = 1 - fast, mask = (1 << bits[fast]) - 1, own = threadIdx.x;
        auto offset = [&](u32 place) {
            return (place & mask) * walk.tiled_strides[fast][side] +
                   (place >> bits[fast]) * walk.tiled_strides[slow][side];
        };
        int room[2] = {int(lens[fast] - (own & mask)), int(lens[slow] - (own >> bits[fast]))};
        u64 start = starts[side] + offset(own);
        EACH(k, N) {
            u32 shared = first + k * THREADS;
            bool is_real = int(shared & mask) < room[0] && int(shared >> bits[fast]) < room[1];
            body(k, is_real, start + offset(shared));
        }
    }
};

template <u32 BITS, class Body> INLINE void for_tiles(const Walk &walk, Body body) {
    if (threadIdx.x >= THREADS) return;
    ROLLED for (u64 number = blockIdx.x; number < walk.count; number += gridDim.x)
        body(Tile<BITS>(walk, number));
}

// Reads each tile along the first axis and writes it along the second, so that both sides' accesses are
// contiguous across a warp. A thread reads LOADS elements at a time, and gives `change` STORES.
template <class Word, u32 LOADS, u32 STORES, class Change>
INLINE void transpose(const Walk &walk, Change change) {
    constexpr u32 BITS = 12, PLACES = 1 << BITS;
    __shared__ Word words[PLACES + PLACES / 32];
    for_tiles<BITS>(walk, [&](const Tile<BITS> &tile) {
        // A gap after each row, or each 32 words, puts the elements of a column in different banks.
        auto padded = [&](u32 place) { return place + (place >> (tile.bits[0] > 5 ? tile.bits[0] : 5)); };
        auto turned = [&](u32 place) { return padded((place << tile.bits[0]) % PLACES | place >> tile.bits[1]); };

        ROLLED for (u32 first = 0; first < PLACES; first += LOADS * THREADS) {
            Word values[LOADS];
            with_size<Word>(walk.sizes[SOURCE], [&](auto zero) {
                tile.visit<LOADS>(SOURCE, 0, first, [&](u32 k, bool is_real, u64 address) {
                    values[k] = is_real ? *(const decltype(zero) *)address : 0;
                });
            });
            EACH(k, LOADS) words[padded(threadIdx.x) + padded(first + k * THREADS)] = values[k];
        }
        __syncthreads();
        ROLLED for (u32 first = 0; first < PLACES; first += STORES * THREADS) {
            Word values[STORES];
            EACH(k, STORES) values[k] = words[turned(threadIdx.x) + turned(first + k * THREADS)];
            change(values);
            with_size<Word>(walk.sizes[DESTINATION], [&](auto zero) {
                tile.visit<STORES>(DESTINATION, 1, first, [&](u32 k, bool is_real, u64 address) {
                    if (is_real) *(decltype(zero) *)address = values[k];
                });
            });
        }
        __syncthreads();
    });
}
