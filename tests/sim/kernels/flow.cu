// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// The helper kernels of a program: they test flags, and set conditions and gates. Each runs as one thread.

typedef unsigned long long u64;

// The driver supplies it when it loads the module.
extern "C" __device__ void cudaGraphSetConditional(u64 condition, unsigned value);

// A load from the cache that all writers go through. A volatile one would count as polling, and so keep the next
// kernel from starting early.
template <class T> static __device__ T load(const T *word) {
#ifdef __CUDA_ARCH__
    return __ldcg(word);
#else
    return *(const volatile T *)word;
#endif
}

// A raised flag stops the launch with this status, which is never zero. A null flag is no test.
struct Test {
    const unsigned *flag;
    u64 status;
};

// The last two follow the helper's decision, and no word.
enum Rule : unsigned { UNUSED, NON_ZERO, EQUAL, SELECT, HOLDS, FAILS };

// Where a value goes: to the gate, or to the condition if that is null.
struct Target {
    u64 condition;
    unsigned *gate;
};

// A null word counts as 1.
struct Setter {
    Target target;
    const unsigned *word;
    Rule rule;
    unsigned operand;
};

// A constant has no address.
struct Number {
    const void *address;
    u64 constant;
};

enum class Scalar : unsigned { U32, I32, F32, U64, I64, F64 };
enum Outcome : unsigned { LESS = 1, SAME = 2, GREATER = 4, UNORDERED = 8 };

// It holds if the comparison has one of `outcomes`, and the loop has made fewer passes than its cap.
struct Decision {
    Number left, right, cap;
    // The status with which the cap stops the launch. If it is zero, the cap only ends the loop.
    u64 capped;
    // The loop's count, and where the host watches it. Either can be null.
    unsigned *passes, *watched;
    Scalar type;
    unsigned outcomes, ends_pass;
};

template <class T, int N> struct List {
    T items[N];
};

// Each kernel's first parameter. A helper that stands behind no gate has a null one.
typedef const unsigned *Gate;

static __device__ void set(const Target &target, unsigned value) {
    if (target.gate)
        *target.gate = value;
    else
        cudaGraphSetConditional(target.condition, value);
}

// Behind a closed gate, and once the launch has stopped, this is a value with which no body runs.
static __device__ unsigned value_of(const Setter &setter, unsigned word, bool is_running) {
    if (setter.rule == SELECT) return is_running ? word : ~0u;
    return is_running && (setter.rule == EQUAL ? word == setter.operand : word != 0);
}

static __device__ u64 bits_of(const Number &number, bool is_wide) {
    if (!number.address) return number.constant;
    return is_wide ? load((const u64 *)number.address) : load((const unsigned *)number.address);
}

template <class T> static __device__ Outcome compare(T left, T right) {
    return left < right ? LESS : left > right ? GREATER : left == right ? SAME : UNORDERED;
}

static __device__ Outcome compare(Scalar type, u64 left, u64 right) {
    if (type == Scalar::I32) return compare(int(left), int(right));
    if (type == Scalar::F32) return compare(__uint_as_float(left), __uint_as_float(right));
    if (type == Scalar::I64) return compare((long long)left, (long long)right);
    if (type == Scalar::F64) return compare(__longlong_as_double(left), __longlong_as_double(right));
    return compare(left, right);
}

// `stop` carries the status from the helper that yields to the later ones. The last helper of a launch
// moves it to `report`, so it is zero between launches. If it `POLLS`, a flag can be in the host's memory.
template <bool POLLS = false, int TESTS, int SETTERS>
static __device__ void steer(Gate gate, u64 *stop, u64 *report, unsigned may_be_stopped,
                             const List<Test, TESTS> &tests, const List<Setter, SETTERS> &setters,
                             const Decision *decision = nullptr) {
    // All loads come first, so that they overlap.
    u64 before = may_be_stopped ? load(stop) : 0, status = before;
    unsigned is_open = gate ? load(gate) : 1, flags[TESTS], words[SETTERS];
    for (int i = 0; i < TESTS; i++) {
        const unsigned *flag = tests.items[i].flag;
        flags[i] = !flag ? 0 : POLLS ? *(const volatile unsigned *)flag : load(flag);
    }
    for (int i = 0; i < SETTERS; i++) words[i] = setters.items[i].word ? load(setters.items[i].word) : 1;
    u64 left = 0, right = 0, cap = 0;
    unsigned passes = 0;
    if (decision) {
        left = bits_of(decision->left, decision->type >= Scalar::U64);
        right = bits_of(decision->right, decision->type >= Scalar::U64);
        cap = bits_of(decision->cap, false);
        if (decision->passes) passes = load(decision->passes) + decision->ends_pass;
    }

    for (int i = 0; i < TESTS; i++)
        if (is_open && !status && flags[i]) status = tests.items[i].status;
    // A pass that yields at its end is not counted, so that a resume within it goes on with the same number.
    bool holds = false;
    if (decision && is_open && !status) {
        if (decision->passes) *decision->passes = passes;
        if (decision->watched) *decision->watched = passes;
        holds = compare(decision->type, left, right) & decision->outcomes;
        if (holds && passes >= cap) holds = false, status = decision->capped;
    }
    if (report) {
        *report = status;
        *stop = 0;
    } else if (status != before) {
        *stop = status;
    }
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < SETTERS; i++) {
        const Setter &setter = setters.items[i];
        if (decision && setter.rule >= HOLDS) words[i] = holds == (setter.rule == HOLDS);
        if (setter.rule != UNUSED) set(setter.target, value_of(setter, words[i], is_open && !status));
    }
}

// A helper runs in every pass of a loop, so the common ones are as small as can be.
extern "C" __global__ void cuda_graph_set(Gate gate, Target target, const unsigned *word) {
    unsigned is_open = gate ? load(gate) : 1, value = load(word);
    set(target, is_open ? value : 0);
}

extern "C" __global__ void cuda_graph_steer_one(Gate gate, u64 *stop, u64 *report, unsigned may_be_stopped,
                                                List<Test, 1> tests, List<Setter, 1> setters) {
    steer(gate, stop, report, may_be_stopped, tests, setters);
}

extern "C" __global__ void cuda_graph_steer_many(Gate gate, u64 *stop, u64 *report, unsigned may_be_stopped,
                                                 List<Test, 8> tests, List<Setter, 4> setters) {
    steer(gate, stop, report, may_be_stopped, tests, setters);
}

extern "C" __global__ void cuda_graph_decide(Gate gate, u64 *stop, u64 *report, unsigned may_be_stopped,
                                             List<Test, 1> tests, List<Setter, 2> setters, Decision decision) {
    steer(gate, stop, report, may_be_stopped, tests, setters, &decision);
}

// It can do all that the others can, and read the flag with which the host cancels a launch.
extern "C" __global__ void cuda_graph_steer_all(Gate gate, u64 *stop, u64 *report, unsigned may_be_stopped,
                                                List<Test, 8> tests, List<Setter, 4> setters, Decision decision) {
    steer<true>(gate, stop, report, may_be_stopped, tests, setters, &decision);
}
