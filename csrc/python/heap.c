#include "python/heap.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

// malloc never maps a block of this size by itself, and freeing one makes it trim the heap.
#define BLOCK ((uintptr_t)96 << 10)
#define LEAST_GROWTH ((uintptr_t)1 << 20)
#define HEADROOM ((uintptr_t)(getenv("HR") ? atoi(getenv("HR")) : 0) << 20)

static void *lid;
static uintptr_t covered; // the heap's end when the lid was last moved

static uintptr_t heap_end(void) { return (uintptr_t)sbrk(0); }

void fsdpc_heap_let_go(void) {
    free(lid);
    lid = NULL;
    covered = 0;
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
#ifdef __GLIBC__
    static bool watches_forks;
    uintptr_t end = heap_end();
    if (end < covered + LEAST_GROWTH)
        return;
    if (!watches_forks && !(watches_forks = pthread_atfork(NULL, NULL, fsdpc_heap_let_go) == 0))
        return;
    void *higher = block_at(end + HEADROOM);
    free(lid);
    lid = higher;
    covered = heap_end();
#endif
}
