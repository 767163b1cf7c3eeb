// The one translation unit: the intrinsics headers are slow to parse, and a first start waits for this build.
#include "pool.c"

#include "attention.c"
#include "linear.c"
#include "rowwise.c"

#include "experts.c"  // it calls the others

const char *stoker_instruction_set(void) { return INSTRUCTION_SET; }
