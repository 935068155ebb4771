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

enum Rule : unsigned { UNUSED, NON_ZERO, EQUAL, SELECT };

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

// `stop` carries the status from the helper that yields to the later ones. The last helper of a launch
// moves it to `report`, so it is zero between launches.
template <int TESTS, int SETTERS>
static __device__ void steer(Gate gate, u64 *stop, u64 *report, unsigned may_be_stopped,
                             const List<Test, TESTS> &tests, const List<Setter, SETTERS> &setters) {
    // All loads come first, so that they overlap.
    u64 before = may_be_stopped ? load(stop) : 0, status = before;
    unsigned is_open = gate ? load(gate) : 1, flags[TESTS], words[SETTERS];
    for (int i = 0; i < TESTS; i++) flags[i] = tests.items[i].flag ? load(tests.items[i].flag) : 0;
    for (int i = 0; i < SETTERS; i++) words[i] = setters.items[i].word ? load(setters.items[i].word) : 1;

    for (int i = 0; i < TESTS; i++)
        if (is_open && !status && flags[i]) status = tests.items[i].status;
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
