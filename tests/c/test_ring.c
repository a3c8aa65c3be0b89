/* A seeded stream goes through a ring in parts of random sizes, which the two sides cut
 * differently. Its bytes look like headers, so that none left from an earlier lap may count. */
#include "check.h"
#include "platform/ring.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STREAM_BYTES = 24 << 20, MOST_PARTS = 4 };
typedef enum { COPIED, FETCHED, FORBIDDEN } large_parts;

static char *make_stream(void)
{
    unsigned seed = 1;
    char *stream = malloc(STREAM_BYTES);
    for (size_t at = 0; at < STREAM_BYTES; at += sizeof(uint64_t)) {
        uint64_t lap = at / sizeof(dpm_ring) + (uint64_t)draw(&seed, 8);
        memcpy(stream + at, &(uint64_t){lap << 32 | (uint64_t)draw(&seed, 999)}, sizeof(uint64_t));
    }
    return stream;
}

/* Returns the bytes in the parts. */
static size_t cut(char *stream, size_t done, unsigned *seed, struct iovec parts[MOST_PARTS])
{
    size_t at = done, unit = draw(seed, 400) ? 8 : 4096;
    for (int i = 0; i < MOST_PARTS; i++) {
        size_t length = draw(seed, 4) ? unit * (size_t)draw(seed, 80) + !draw(seed, 500) : 0;
        parts[i] =
            (struct iovec){stream + at, length < STREAM_BYTES - at ? length : STREAM_BYTES - at};
        at += parts[i].iov_len;
    }
    return at - done;
}

static void drop_front(struct iovec parts[MOST_PARTS], size_t bytes)
{
    for (int i = 0; i < MOST_PARTS; i++) {
        size_t dropped = bytes < parts[i].iov_len ? bytes : parts[i].iov_len;
        parts[i] = (struct iovec){(char *)parts[i].iov_base + dropped, parts[i].iov_len - dropped};
        bytes -= dropped;
    }
}

static void write_stream(dpm_ring *ring, char *stream, large_parts way, unsigned seed)
{
    dpm_ring_writer writer = {.ring = ring, .may_offer = way != COPIED};
    struct iovec parts[MOST_PARTS];
    for (size_t done = 0; done < STREAM_BYTES;)
        for (size_t end = done + cut(stream, done, &seed, parts); done < end;) {
            size_t written = dpm_ring_write(&writer, parts, MOST_PARTS);
            drop_front(parts, written);
            done += written;
            if (!written)
                sched_yield();
        }
    CHECK(way != FORBIDDEN || !writer.may_offer);
}

static void carry(char *stream, large_parts way, unsigned seed)
{
    dpm_ring *ring =
        mmap(NULL, sizeof *ring, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t writer = fork();
    if (!writer) {
        write_stream(ring, stream, way, seed);
        _exit(0);
    }
    dpm_ring_reader reader = {.ring = ring, .writer = way == FORBIDDEN ? 0 : writer};
    char *received = calloc(STREAM_BYTES, 1);
    struct iovec parts[MOST_PARTS];
    seed += 100;
    for (size_t done = 0; done < STREAM_BYTES;) {
        cut(received, done, &seed, parts);
        done += dpm_ring_read(&reader, parts, MOST_PARTS);
        if (!dpm_ring_has_bytes(&reader))
            sched_yield();
    }
    int status = -1;
    CHECK(waitpid(writer, &status, 0) == writer && status == 0);
    CHECK(memcmp(stream, received, STREAM_BYTES) == 0 && !dpm_ring_has_bytes(&reader));
    free(received);
}

int main(void)
{
    char *stream = make_stream();
    for (large_parts way = COPIED; way <= FORBIDDEN; way++)
        carry(stream, way, way);
    free(stream);
    puts("passed");
    return 0;
}
