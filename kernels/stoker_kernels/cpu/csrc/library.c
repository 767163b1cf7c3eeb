// The one translation unit: the intrinsics headers are slow to parse, and a first start waits for this build.
#include "pool.c"

#include "attention.c"
#include "linear.c"
#include "rowwise.c"
#include "sample.c"

#include "experts.c"  // it calls the others

const char *stoker_instruction_set(void) { return INSTRUCTION_SET; }
int stoker_has_pairs(void) { return HAS_PAIRS; }

struct call {
    int (*operation)(const void *args);
    const void *args;
};

// Recorded calls, up to one with no operation.
int stoker_replay(const struct call *call) {
    int status = OK;
    for (; call->operation && status == OK; call++) status = call->operation(call->args);
    return status;
}
