// The probes that stand between the steps of a program while it is profiled, checked or compared.

#include "striding.cuh"

struct Entry {
    u64 values[2];
    unsigned sites[2];
};

// `len` goes on counting when there is no more room.
struct Log {
    u64 *len;
    Entry *entries;
    u64 room;
};

static __device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds) : : "memory");
    return nanoseconds;
}

// The sum of a site's ends less that of its starts, and the number of its ends.
struct Total {
    u64 nanoseconds, runs;
};

// One thread ends the time of one site and starts that of another. Either total can be null. It reads the clock again
// once it has its place in the log, so that the wait for that counts for neither.
extern "C" __global__ void cuda_graph_stamp(Log log, Total *ended, Total *started, unsigned ended_site,
                                            unsigned started_site) {
    u64 end = now(), at = atomicAdd(log.len, 1), start;
    if (at < log.room) {
        start = now();
        log.entries[at] = {{end, start}, {ended_site, started_site}};
    } else {
        start = now();
    }
    if (ended) {
        atomicAdd(&ended->nanoseconds, end);
        atomicAdd(&ended->runs, 1);
    }
    if (started) atomicAdd(&started->nanoseconds, -start);
}

static __device__ u64 element(const char *start, u64 index, unsigned size) {
    if (size == 1) return reinterpret_cast<const unsigned char *>(start)[index];
    if (size == 2) return reinterpret_cast<const unsigned short *>(start)[index];
    if (size == 4) return reinterpret_cast<const unsigned *>(start)[index];
    return reinterpret_cast<const u64 *>(start)[index];
}

// A float is not finite if it has all the bits of `exponent`, and is a NaN if it also has one of `fraction`.
struct Floats {
    const char *start;
    u64 len, exponent, fraction;
    unsigned size;
};

// Before a step `found` is null, and this notes in `before` which elements are not finite. After the step it finds the
// first that has ceased to be finite, and leaves the inverse of its key in `found`, unless that has a higher one.
extern "C" __global__ void cuda_graph_scan(Floats floats, unsigned *before, u64 *found, u64 buffer_key) {
    u64 words = (floats.len + 31) / 32;
    for (u64 word = first_index(); word < words; word += thread_count()) {
        unsigned known = found ? before[word] : 0;
        for (u64 bit = 0, index = word; index < floats.len; bit++, index += words) {
            u64 bits = element(floats.start, index, floats.size);
            if ((bits & floats.exponent) != floats.exponent || known >> bit & 1) continue;
            known |= 1u << bit;
            if (found) atomicMax(found, ~(buffer_key | index << 1 | ((bits & floats.fraction) != 0)));
        }
        if (!found) before[word] = known;
    }
}

// One thread sets a word of the host's that says where the launch is. It keeps a copy of that for as long as no scan has found
// anything, and else gives the host the first finding.
extern "C" __global__ void cuda_graph_note(unsigned *word, unsigned *copy, unsigned factor, unsigned addend,
                                           const u64 *found, u64 *reported) {
    unsigned value = *word * factor + addend;
    *word = value;
    if (!*found)
        *copy = value;
    else if (!*reported)
        *reported = *found;
}

// Adds a hash of each element and its place to `digest`.
extern "C" __global__ void cuda_graph_digest(const char *start, u64 len, unsigned size, u64 *digest) {
    u64 sum = 0;
    for (u64 i = first_index(); i < len; i += thread_count()) {
        u64 hash = element(start, i, size) + (u64(start) + i * size) * 0x9E3779B97F4A7C15;
        for (int round = 0; round < 2; round++) hash = (hash ^ hash >> 32) * 0xD1342543DE82EF95;
        sum += hash ^ hash >> 32;
    }
    if (sum) atomicAdd(digest, sum);
}

// One thread moves a site's digest to the log.
extern "C" __global__ void cuda_graph_log_digest(Log log, u64 *digest, unsigned site) {
    u64 at = atomicAdd(log.len, 1);
    if (at < log.room) log.entries[at] = {{*digest, 0}, {site, 0}};
    *digest = 0;
}
