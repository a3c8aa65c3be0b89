/* The messages of a halo update: one to each neighbour, straight from edge rows to ghost rows. */
#include "base/error.h"
#include "data/blocks.h"

enum { PROBES = 8 }; /* slots that an array may have */

/* Hashed eight bytes at a time, because every update needs it. */
uint64_t dpm_halo_digest(const dpm_layout *layout, unsigned key)
{
    uint64_t words[] = {key, layout->outer, (uint64_t)layout->length, layout->row_bytes,
                        (uint64_t)layout->halo << 1 | dpm_wraps(layout)};
    uint64_t digest = 1;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        digest = (digest ^ words[i]) * 0x9e3779b97f4a7c15U;
        digest ^= digest >> 32;
    }
    return digest | 1;
}

int dpm_find_halo_slot(const dpm_halos *halos, uint64_t digest)
{
    int slot = (int)((digest >> 1) % DPM_HALO_SLOTS);
    for (int i = 1; i < PROBES && halos->agreed[slot] && halos->agreed[slot] != digest; i++)
        slot = (slot + 1) % DPM_HALO_SLOTS;
    return slot;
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
        DPM_TRY(dpm_post(receives, DPM_RECEIVE, dpm_region_of(layout, part, sides[side].ghost),
                         peer, tag + side, comm));
        DPM_TRY(dpm_post(sends, DPM_SEND, dpm_region_of(layout, part, sides[side].edge), peer,
                         tag + 1 - side, comm));
    }
    return DPM_OK;
}

int dpm_test_halos(void *subject, bool *done)
{
    dpm_halos *halos = subject;
    DPM_TRY(dpm_test_requests(&halos->receives, done));
    return *done ? dpm_test_requests(&halos->sends, done) : DPM_OK;
}

void dpm_cancel_halo_receives(dpm_halos *halos)
{
    dpm_requests *receives = &halos->receives;
    for (int i = receives->finished; i < receives->count; i++)
        if (receives->items[i] != MPI_REQUEST_NULL)
            MPI_Cancel(&receives->items[i]);
}
