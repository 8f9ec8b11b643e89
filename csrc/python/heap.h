// Keeps the pages that one CPU step frees for the next, without changing a setting of malloc's.
//
// glibc gives the free top of its heap back to the kernel, so after every `zero_grad()` the
// gradients and activations would be faulted in again. It cannot give back what lies below a block
// that is in use. So one block, the lid, is held above all that a backward has needed.
//
// Both functions need the GIL. With another malloc, the lid is one idle block.
#pragma once

// Moves the lid to the top of the heap, if that has grown past it. Otherwise it costs a comparison.
void fsdpc_heap_keep(void);

// Frees the lid, and gives back the free pages that it held. A forked child does so by itself.
void fsdpc_heap_let_go(void);
