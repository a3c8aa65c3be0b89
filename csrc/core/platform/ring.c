#include "platform/ring.h"

#include <string.h>

enum {
    LINES = DPM_RING_LINES,
    LONGEST_RECORD_LINES = LINES / 16, /* so that both sides copy at the same time */
    HEADER_BYTES = sizeof(uint64_t),
    SMALLEST_OFFER_BYTES = 96 << 10
};
static const uint32_t offer_mark = UINT32_MAX; /* in place of a length */

typedef struct {
    const struct iovec *part, *end;
    size_t offset;
} cursor;

static size_t least(size_t first, size_t second)
{
    return first < second ? first : second;
}

static dpm_ring_line *line_at(dpm_ring *ring, uint64_t position)
{
    return &ring->lines[position % LINES];
}

static uint32_t lap_at(uint64_t position)
{
    return (uint32_t)(position / LINES + 1);
}

/* Returns 0 until the record is whole. */
static uint32_t next_length(const dpm_ring_reader *reader)
{
    uint64_t header = atomic_load_explicit(&line_at(reader->ring, reader->position)->header,
                                           memory_order_acquire);
    return header >> 32 == lap_at(reader->position) ? (uint32_t)header : 0;
}

static uint64_t lines_for(size_t length)
{
    return (HEADER_BYTES + length + DPM_LINE_BYTES - 1) / DPM_LINE_BYTES;
}

static void advance(cursor *parts, size_t bytes)
{
    parts->offset += bytes;
    if (parts->offset == parts->part->iov_len)
        *parts = (cursor){parts->part + 1, parts->end, 0};
}

static struct iovec rest_of_part(const cursor *parts)
{
    return (struct iovec){(char *)parts->part->iov_base + parts->offset,
                          parts->part->iov_len - parts->offset};
}

static bool is_to_offer(const dpm_ring_writer *writer, const cursor *parts)
{
    return writer->may_offer && rest_of_part(parts).iov_len >= SMALLEST_OFFER_BYTES;
}

/* The line after the last record always stays free. */
static uint64_t room_for_record(dpm_ring_writer *writer)
{
    if (writer->position - writer->read_position + LONGEST_RECORD_LINES >= LINES)
        writer->read_position =
            atomic_load_explicit(&writer->ring->read_position, memory_order_acquire);
    uint64_t free_lines = LINES - 1 - (writer->position - writer->read_position);
    return least(least(free_lines, LINES - writer->position % LINES), LONGEST_RECORD_LINES);
}

/* The reader looks at the next line at once, where old payload could pass for a header. To clear
 * that line every time would cost a second transfer between the cores. */
static void publish(dpm_ring_writer *writer, uint64_t length, uint64_t lines)
{
    uint64_t first = writer->position, next = first + lines;
    writer->has_payload[first % LINES] = false;
    if (lines > 1)
        memset(&writer->has_payload[first % LINES + 1], true, lines - 1);
    if (writer->has_payload[next % LINES])
        atomic_store_explicit(&line_at(writer->ring, next)->header, 0, memory_order_relaxed);
    atomic_store_explicit(&line_at(writer->ring, first)->header,
                          (uint64_t)lap_at(first) << 32 | length, memory_order_release);
    writer->position = next;
}

static size_t write_record(dpm_ring_writer *writer, cursor *parts, size_t most)
{
    char *bytes = (char *)line_at(writer->ring, writer->position) + HEADER_BYTES;
    size_t length = 0;
    while (length < most && parts->part < parts->end && !is_to_offer(writer, parts)) {
        struct iovec own = rest_of_part(parts);
        size_t piece = least(own.iov_len, most - length);
        if (piece)
            memcpy(bytes + length, own.iov_base, piece);
        length += piece;
        advance(parts, piece);
    }
    if (length)
        publish(writer, length, lines_for(length));
    return length;
}

static void make_offer(dpm_ring_writer *writer, struct iovec part)
{
    memcpy(line_at(writer->ring, writer->position)->first_bytes, &part, sizeof part);
    writer->offered_bytes = part.iov_len;
    publish(writer, offer_mark, 1);
}

size_t dpm_ring_write(dpm_ring_writer *writer, const struct iovec *parts, int count)
{
    cursor rest = {parts, parts + count, 0};
    size_t written = 0;
    if (writer->offered_bytes) {
        if (atomic_load_explicit(&writer->ring->read_position, memory_order_acquire) !=
            writer->position)
            return 0;
        written = writer->ring->fetched_bytes;
        writer->may_offer = written == writer->offered_bytes;
        writer->offered_bytes = 0;
        while (!rest.part->iov_len)
            rest.part++;
        advance(&rest, written);
    }
    while (rest.part < rest.end) {
        uint64_t room = room_for_record(writer);
        if (!room)
            break;
        if (is_to_offer(writer, &rest)) {
            make_offer(writer, rest_of_part(&rest));
            break;
        }
        written += write_record(writer, &rest, room * DPM_LINE_BYTES - HEADER_BYTES);
    }
    return written;
}

static void finish_record(dpm_ring_reader *reader, uint64_t lines)
{
    reader->taken_bytes = 0;
    reader->position += lines;
    atomic_store_explicit(&reader->ring->read_position, reader->position, memory_order_release);
}

static size_t read_record(dpm_ring_reader *reader, const dpm_ring_line *record, size_t length,
                          struct iovec own)
{
    size_t piece = least(own.iov_len, length - reader->taken_bytes);
    memcpy(own.iov_base, (const char *)record + HEADER_BYTES + reader->taken_bytes, piece);
    reader->taken_bytes += piece;
    if (reader->taken_bytes == length)
        finish_record(reader, lines_for(length));
    return piece;
}

/* The kernel may forbid this, and the writer then sends the rest in records. */
static size_t fetch_offer(dpm_ring_reader *reader, const dpm_ring_line *record, struct iovec own)
{
    struct iovec offer;
    memcpy(&offer, record->first_bytes, sizeof offer);
    struct iovec rest = {(char *)offer.iov_base + reader->taken_bytes,
                         offer.iov_len - reader->taken_bytes};
    ssize_t fetched = process_vm_readv(reader->writer, &own, 1, &rest, 1, 0);
    size_t piece = fetched > 0 ? (size_t)fetched : 0;
    reader->taken_bytes += piece;
    if (!piece || piece == rest.iov_len) {
        reader->ring->fetched_bytes = reader->taken_bytes;
        finish_record(reader, 1);
    }
    return piece;
}

size_t dpm_ring_read(dpm_ring_reader *reader, const struct iovec *parts, int count)
{
    cursor rest = {parts, parts + count, 0};
    size_t total = 0;
    while (rest.part < rest.end) {
        const dpm_ring_line *record = line_at(reader->ring, reader->position);
        uint32_t length = next_length(reader);
        if (!length)
            break;
        struct iovec own = rest_of_part(&rest);
        size_t piece = 0;
        if (own.iov_len)
            piece = length == offer_mark ? fetch_offer(reader, record, own)
                                         : read_record(reader, record, length, own);
        total += piece;
        advance(&rest, piece);
    }
    return total;
}

bool dpm_ring_has_bytes(const dpm_ring_reader *reader)
{
    return next_length(reader) != 0;
}
