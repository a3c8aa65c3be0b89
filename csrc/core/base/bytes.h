/* Strings of bytes, the blocks that hold them, and passing them between ranks. */
#ifndef DPM_BYTES_H
#define DPM_BYTES_H

#include "dpm.h"

typedef struct {
    void *data;
    size_t size;
} dpm_bytes;

/* Blocks that are freed together. Start it as {0}. */
typedef struct {
    void **blocks;
    size_t count;
} dpm_heap;

/* Take over a block from malloc, and return it. After NULL, the block has been freed. */
void *dpm_adopt(dpm_heap *heap, void *block);
void dpm_free_heap(dpm_heap *heap);

/* Make room for one more item in a list that has `count`, and only ever grows by this call. Returns
 * the list, which may have moved, or NULL with the list as it was. */
void *dpm_extend(void *items, size_t count, size_t item_bytes);

/* Fill `text` with random hexadecimal digits and a NUL. */
void dpm_make_token(char *text, size_t size);

/* Both are collective, and sleep while they wait. The first gives every other rank a copy of the
 * root's bytes, from malloc and with a NUL after them. The second gives rank 0 those of each rank,
 * as one allocation. */
int dpm_share_bytes(MPI_Comm comm, int root, dpm_bytes *bytes);
int dpm_gather_bytes(MPI_Comm comm, dpm_bytes own, dpm_bytes **all);

#endif
