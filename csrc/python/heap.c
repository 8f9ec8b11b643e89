#include "python/heap.h"

#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

// malloc never maps a block of this size by itself, and freeing one makes it trim the heap.
#define BLOCK ((uintptr_t)96 << 10)
#define LEAST_GROWTH ((uintptr_t)1 << 20)

static void *lid;
static uintptr_t covered; // the heap's end when the lid was last moved

static uintptr_t heap_end(void) { return (uintptr_t)sbrk(0); }

// Another thread may fork at any moment, and its child must not find a freed lid.
static void replace_lid(void *block) {
    void *old = lid;
    lid = block;
    free(old);
}

void fsdpc_heap_let_go(void) {
    covered = 0;
    if (!lid)
        return;
    replace_lid(NULL);
#ifdef __GLIBC__
    malloc_trim(0); // small blocks may have settled beside the lid, and would hold all below them
#endif
}

static bool user_chooses_trimming(void) {
    const char *tunables = getenv("GLIBC_TUNABLES");
    return getenv("MALLOC_TRIM_THRESHOLD_") || (tunables && strstr(tunables, "trim_threshold"));
}

// malloc fills its holes first, so this takes blocks until one lies at `height`, and frees the
// rest. The heap lies above the program. A block from elsewhere, as another thread gets, ends the
// search.
static void *block_at(uintptr_t height) {
    uintptr_t program = getauxval(AT_PHDR);
    void **taken = NULL, **block;
    while ((uintptr_t)(block = malloc(BLOCK)) > program && (uintptr_t)block + BLOCK < height) {
        *block = taken;
        taken = block;
    }
    while (taken) {
        void **next = *taken;
        free(taken);
        taken = next;
    }
    return block;
}

void fsdpc_heap_keep(void) {
    static bool watches_forks;
    uintptr_t end = heap_end();
    if (end < covered + LEAST_GROWTH)
        return;
    if (!watches_forks && !(watches_forks = pthread_atfork(NULL, NULL, fsdpc_heap_let_go) == 0))
        return;
    replace_lid(user_chooses_trimming() ? NULL : block_at(end));
    covered = heap_end();
}
