/* Cost of a redistribution: one round, one message for each pair of ranks whose
 * rows overlap, and no buffer beyond the source and the target. */
#include "data/blocks.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

dpm_range dpm_block(int64_t length, int size, int rank)
{
    if (length < 0 || rank < 0 || rank >= size)
        return (dpm_range){0, 0};
    int64_t each = length / size, longer = length % size;
    int64_t start = rank * each + (rank < longer ? rank : longer);
    return (dpm_range){start, start + each + (rank < longer)};
}

static int ranks_with_rows(const dpm_layout *layout, int size)
{
    return layout->length < size ? (int)layout->length : size;
}

dpm_part dpm_padded_part(const dpm_layout *layout, const void *data, int size, int rank)
{
    dpm_range block = dpm_block(layout->length, size, rank);
    return (dpm_part){(char *)data, {block.start - layout->halo, block.stop + layout->halo}};
}

dpm_range dpm_lasting_rows(const dpm_layout *layout, int size, int rank)
{
    dpm_range rows = dpm_block(layout->length, size, rank);
    if (!layout->periodic && rank == 0)
        rows.start -= layout->halo;
    if (!layout->periodic && rank == ranks_with_rows(layout, size) - 1)
        rows.stop += layout->halo;
    return rows;
}

int dpm_check_layout(const dpm_layout *layout, int size)
{
    if (!layout || layout->length < 0 || layout->halo < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "a layout needs a length and a halo of 0 or more");
    double rows = (double)layout->length + 2.0 * layout->halo;
    if (layout->length > INT64_MAX - layout->halo ||
        rows * (double)layout->outer * (double)layout->row_bytes >= (double)SIZE_MAX)
        return dpm_fail(DPM_ERR_ARGUMENT, "a layout has more bytes than can be addressed");
    if (layout->halo == 0)
        return DPM_OK;
    int64_t narrowest = layout->length ? layout->length / ranks_with_rows(layout, size) : 0;
    if (layout->halo > narrowest)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "a halo of %d is wider than a block: %" PRId64
                        " rows among %d members leave a block of %" PRId64,
                        layout->halo, layout->length, size, narrowest);
    return DPM_OK;
}

int dpm_check_block(const dpm_layout *layout, const void *block, int size, int rank)
{
    DPM_TRY(dpm_check_layout(layout, size));
    if (!block && dpm_has_bytes(layout, dpm_block(layout->length, size, rank)))
        return dpm_fail(DPM_ERR_ARGUMENT, "rank %d has rows of an array, but gave no block", rank);
    return DPM_OK;
}

void dpm_spell_layout(char call[DPM_LAYOUT_CALL_BYTES], const char *name, const dpm_layout *layout,
                      const char *more)
{
    dpm_layout given = layout ? *layout : (dpm_layout){0};
    snprintf(call, DPM_LAYOUT_CALL_BYTES,
             "%s(outer=%zu, length=%" PRId64 ", row_bytes=%zu, halo=%d%s%s)", name, given.outer,
             given.length, given.row_bytes, given.halo, dpm_wraps(&given) ? ", periodic" : "",
             more);
}

int dpm_neighbour(const dpm_layout *layout, int size, int rank, int side)
{
    int ring = ranks_with_rows(layout, size), peer = rank + (side ? 1 : -1);
    if (rank >= ring || (!layout->periodic && (peer < 0 || peer >= ring)))
        return -1;
    return (peer + ring) % ring;
}

static dpm_range overlap(dpm_range a, dpm_range b)
{
    dpm_range both = {a.start > b.start ? a.start : b.start, a.stop < b.stop ? a.stop : b.stop};
    return both.start < both.stop ? both : (dpm_range){0, 0};
}

static size_t row_count(dpm_range rows)
{
    return (size_t)(rows.stop - rows.start);
}

static dpm_region region_of(const dpm_layout *layout, dpm_part part, dpm_range rows)
{
    if (row_count(rows) == 0 || layout->outer == 0 || layout->row_bytes == 0)
        return (dpm_region){0};
    return (dpm_region){part.data + (size_t)(rows.start - part.stored.start) * layout->row_bytes,
                        layout->outer, row_count(rows) * layout->row_bytes,
                        row_count(part.stored) * layout->row_bytes};
}

int dpm_redistribute(MPI_Comm comm, int tag, const dpm_layout *layout, const dpm_range *held,
                     dpm_part source, const dpm_range *wanted, dpm_part target,
                     uint64_t *bytes_moved)
{
    int rank, size, status = DPM_OK;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    dpm_requests requests = {0};
    for (int peer = 0; peer < size && status == DPM_OK; peer++) {
        size_t arriving = row_count(wanted[peer]) - row_count(overlap(held[peer], wanted[peer]));
        *bytes_moved += arriving * layout->outer * layout->row_bytes;
        if (peer == rank)
            continue;
        dpm_region in = region_of(layout, target, overlap(held[peer], wanted[rank]));
        dpm_region out = region_of(layout, source, overlap(held[rank], wanted[peer]));
        status = dpm_post(&requests, DPM_RECEIVE, in, peer, tag, comm);
        if (status == DPM_OK)
            status = dpm_post(&requests, DPM_SEND, out, peer, tag, comm);
    }
    if (status == DPM_OK) {
        dpm_range kept = overlap(held[rank], wanted[rank]);
        dpm_region from = region_of(layout, source, kept), to = region_of(layout, target, kept);
        for (size_t run = 0; run < from.runs; run++)
            memcpy(to.data + run * to.stride, from.data + run * from.stride, from.run_bytes);
        status = dpm_requests_finish(&requests);
    }
    dpm_requests_free(&requests);
    return status;
}

int dpm_post_halo(dpm_requests *receives, dpm_requests *sends, MPI_Comm comm, int tag,
                  const dpm_layout *layout, void *block)
{
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    int halo = layout->halo;
    if (halo == 0)
        return DPM_OK;
    dpm_part part = dpm_padded_part(layout, block, size, rank);
    int64_t start = part.stored.start + halo, stop = part.stored.stop - halo;
    const struct {
        dpm_range ghost, edge;
    } sides[2] = {
        {{start - halo, start}, {start, start + halo}},
        {{stop, stop + halo}, {stop - halo, stop}},
    };
    /* The tag names the receiver's side, as both neighbours may be one rank. */
    for (int side = 0; side < 2; side++) {
        int peer = dpm_neighbour(layout, size, rank, side);
        if (peer < 0)
            continue;
        DPM_TRY(dpm_post(receives, DPM_RECEIVE, region_of(layout, part, sides[side].ghost), peer,
                         tag + side, comm));
        DPM_TRY(dpm_post(sends, DPM_SEND, region_of(layout, part, sides[side].edge), peer,
                         tag + 1 - side, comm));
    }
    return DPM_OK;
}
