/* A stream of bytes through shared memory, from one writer to one reader. No call waits, and a
 * process that dies in one leaves nothing for the other to hang on.
 *
 * The bytes travel in records. Each begins a cache line with its header, which the reader watches,
 * so a small message costs one transfer between the cores. For a large part, the record is only an
 * offer: its address, from which the reader has the kernel copy it. */
#ifndef DPM_RING_H
#define DPM_RING_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

enum { DPM_LINE_BYTES = 64, DPM_RING_LINES = 4096 };

typedef struct {
    _Atomic uint64_t header; /* the lap in which it was written, and the length */
    char first_bytes[DPM_LINE_BYTES - sizeof(uint64_t)];
} dpm_ring_line;

/* All zero at first. Positions count the lines since the stream began. */
typedef struct {
    _Alignas(2 * DPM_LINE_BYTES) _Atomic uint64_t read_position;
    size_t fetched_bytes; /* of the last offer. If they are not all, the writer makes no more */
    _Alignas(2 * DPM_LINE_BYTES) dpm_ring_line lines[DPM_RING_LINES];
} dpm_ring;

/* Each side's own, and zero at first but for the first two fields. */
typedef struct {
    dpm_ring *ring;
    bool may_offer;
    size_t offered_bytes; /* while an offer is open */
    uint64_t position;
    uint64_t read_position;           /* as last seen */
    bool has_payload[DPM_RING_LINES]; /* where a line would have its header */
} dpm_ring_writer;

typedef struct {
    dpm_ring *ring;
    pid_t writer;
    uint64_t position;
    size_t taken_bytes; /* of the record there */
} dpm_ring_reader;

/* Copy as much as there is room for, or as has arrived, and return the number of bytes. The writer
 * must come again with the rest, unchanged and at the same address, because it may be on offer. */
size_t dpm_ring_write(dpm_ring_writer *writer, const struct iovec *parts, int count);
size_t dpm_ring_read(dpm_ring_reader *reader, const struct iovec *parts, int count);

bool dpm_ring_has_bytes(const dpm_ring_reader *reader);

#endif
