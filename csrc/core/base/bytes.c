#include "base/bytes.h"

#include "base/error.h"
#include "base/transfer.h"
#include "base/wait.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/random.h>

void *dpm_extend(void *items, size_t count, size_t item_bytes)
{
    return count & (count - 1) ? items : realloc(items, (count ? 2 * count : 1) * item_bytes);
}

void *dpm_adopt(dpm_heap *heap, void *block)
{
    void **blocks = block ? dpm_extend(heap->blocks, heap->count, sizeof *blocks) : NULL;
    if (!blocks) {
        free(block);
        return NULL;
    }
    heap->blocks = blocks;
    return blocks[heap->count++] = block;
}

void dpm_free_heap(dpm_heap *heap)
{
    while (heap->count)
        free(heap->blocks[--heap->count]);
    free(heap->blocks);
    heap->blocks = NULL;
}

void dpm_make_token(char *text, size_t size)
{
    while (getrandom(text, size, 0) < 0) { /* only a signal fails it */
    }
    for (size_t i = 0; i < size; i++)
        text[i] = "0123456789abcdef"[text[i] & 15];
    text[size - 1] = '\0';
}

static int doze_on(MPI_Request *request)
{
    return dpm_wait(
        &(dpm_waiting){.test = dpm_test_request, .subject = request, .patience = DPM_DOZE});
}

int dpm_share_bytes(MPI_Comm comm, int root, dpm_bytes *bytes)
{
    int rank;
    MPI_Request request;
    MPI_Comm_rank(comm, &rank);
    uint64_t size = rank == root ? bytes->size : 0;
    DPM_TRY(DPM_MPI(MPI_Ibcast(&size, 1, MPI_UINT64_T, root, comm, &request)));
    DPM_TRY(doze_on(&request));
    if (rank != root)
        *bytes = (dpm_bytes){calloc(size + 1, 1), size};
    return bytes->data || !size ? dpm_broadcast(bytes->data, size, root, comm) : dpm_no_memory();
}

static int gather_into(MPI_Comm comm, dpm_bytes own, int count, int *sizes, dpm_bytes **all)
{
    int size = (int)own.size, *offsets = sizes + count;
    size_t total = (size_t)count * sizeof **all;
    MPI_Request request;
    DPM_TRY(DPM_MPI(MPI_Igather(&size, 1, MPI_INT, sizes, 1, MPI_INT, 0, comm, &request)));
    DPM_TRY(doze_on(&request));
    for (int rank = 0; rank < count; rank++) {
        offsets[rank] = (int)total;
        total += ((size_t)sizes[rank] + 7) & ~(size_t)7;
    }
    *all = count && total <= INT_MAX ? calloc(total, 1) : NULL;
    if (count && !*all)
        return dpm_no_memory();
    for (int rank = 0; rank < count; rank++)
        (*all)[rank] = (dpm_bytes){(char *)*all + offsets[rank], (size_t)sizes[rank]};
    return DPM_MPI(MPI_Gatherv(own.data, size, MPI_BYTE, *all, sizes, offsets, MPI_BYTE, 0, comm));
}

int dpm_gather_bytes(MPI_Comm comm, dpm_bytes own, dpm_bytes **all)
{
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    int count = rank ? 0 : size, *sizes = calloc(2 * (size_t)count + 1, sizeof *sizes);
    *all = NULL;
    int status = sizes ? gather_into(comm, own, count, sizes, all) : dpm_no_memory();
    free(sizes);
    return status;
}
