/* Writing a member's files, and reading any stretch of them. Each chunk of a file has a checksum,
 * so a reader checks what it reads while that is in the cache, and little else. */
#include "store/private.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SLICE_BYTES = DPM_VIEW_WINDOW_BYTES, /* read and summed at a time */
    FLUSH_BYTES = 1 << 23,               /* after which the disk is set going */
    LEAST_CHUNK_BYTES = 1 << 20,
    MOST_CHUNKS = 256,
    MOST_OPEN_FILES = 32
};

/* zlib's. Every Linux has the library, but its header is a package apart. */
unsigned long crc32_z(unsigned long before, const unsigned char *data, size_t size);

uint32_t dpm_checksum(uint32_t before, const void *data, size_t size)
{
    return (uint32_t)crc32_z(before, data, size);
}

char *dpm_join(char path[DPM_PATH_BYTES], const char *folder, const char *name)
{
    if (snprintf(path, DPM_PATH_BYTES, "%s/%s", folder, name) >= DPM_PATH_BYTES)
        path[0] = '\0';
    return path;
}

int dpm_io_error(const char *path)
{
    return dpm_fail(DPM_ERR_IO, "[Errno %d] %s: '%s'", errno, strerror(errno), path);
}

static uint64_t lesser(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* ---- Writing ---- */

typedef struct {
    char path[DPM_PATH_BYTES];
    int descriptor;
    uint64_t position, flushed;
    uint64_t chunk_bytes; /* 0 if it need not be durable */
    uint32_t checksums[MOST_CHUNKS];
} file_writer;

static int write_on(void *subject, void *data, size_t size)
{
    file_writer *file = subject;
    for (const char *rest = data, *end = rest + size; rest < end;) {
        uint64_t chunk = file->chunk_bytes, wanted = lesser((size_t)(end - rest), FLUSH_BYTES);
        ssize_t written = write(file->descriptor, rest,
                                chunk ? lesser(wanted, chunk - file->position % chunk) : wanted);
        if (written < 0 && errno != EINTR)
            return dpm_io_error(file->path);
        if (written <= 0)
            continue;
        uint32_t *sum = chunk ? &file->checksums[file->position / chunk] : NULL;
        file->position += (size_t)written;
        if (sum && file->position - file->flushed >= FLUSH_BYTES) {
            posix_fadvise(file->descriptor, (off_t)file->flushed,
                          (off_t)(file->position - file->flushed), POSIX_FADV_DONTNEED);
            file->flushed = file->position;
        }
        if (sum)
            *sum = dpm_checksum(*sum, rest, (size_t)written);
        rest += written;
    }
    return DPM_OK;
}

/* Files that are written and still open. A disk syncs many at once nearly as fast as one. */
typedef struct {
    const char *folder;
    bool is_durable;
    int count, descriptors[MOST_OPEN_FILES];
    const char *names[MOST_OPEN_FILES];
} open_files;

/* Returns `status`, or else the first error. NFS reports a full disk only at the close. */
static int close_files(open_files *files, int status)
{
    char path[DPM_PATH_BYTES];
    for (int i = 0; i < files->count; i++) {
        dpm_join(path, files->folder, files->names[i]);
        if (status == DPM_OK && files->is_durable && fsync(files->descriptors[i]) != 0)
            status = dpm_io_error(path);
        if (close(files->descriptors[i]) != 0 && status == DPM_OK)
            status = dpm_io_error(path);
    }
    files->count = 0;
    return status;
}

/* The program may be computing meanwhile, and must not run out of descriptors. */
static bool may_open_more(const open_files *files)
{
    return files->count < MOST_OPEN_FILES &&
           files->descriptors[files->count - 1] < sysconf(_SC_OPEN_MAX) / 2;
}

static int write_file(open_files *files, file_writer *file, const dpm_extent *first,
                      const dpm_extent *end)
{
    dpm_join(file->path, files->folder, first->file);
    file->descriptor = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file->descriptor < 0)
        return dpm_io_error(file->path);
    files->names[files->count] = first->file;
    files->descriptors[files->count++] = file->descriptor;
    for (const dpm_extent *extent = first; extent < end; extent++)
        DPM_TRY(dpm_stream_view(&extent->view, DPM_SEND, write_on, file));
    if (files->is_durable) /* only sets the disk going */
        sync_file_range(file->descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
    return may_open_more(files) ? DPM_OK : close_files(files, DPM_OK);
}

static bool add_entry(yyjson_mut_doc *document, yyjson_mut_val *files, const char *name, int rank,
                      uint64_t bytes, const file_writer *file)
{
    yyjson_mut_val *entry = yyjson_mut_obj_add_obj(document, files, name);
    uint64_t chunk = file->chunk_bytes;
    if (!yyjson_mut_obj_add_int(document, entry, "rank", rank) ||
        !yyjson_mut_obj_add_uint(document, entry, "bytes", bytes))
        return false;
    return !chunk ||
           (yyjson_mut_obj_add_uint(document, entry, "chunk_bytes", chunk) &&
            yyjson_mut_obj_add_val(document, entry, "crc32",
                                   yyjson_mut_arr_with_uint32(document, file->checksums,
                                                              (bytes + chunk - 1) / chunk)));
}

int dpm_write_files(const dpm_extents *extents, const char *folder, bool is_durable, int rank,
                    dpm_bytes *receipt)
{
    yyjson_mut_doc *document = yyjson_mut_doc_new(NULL);
    yyjson_mut_val *files = yyjson_mut_obj(document);
    open_files unsynced = {.folder = folder, .is_durable = is_durable};
    int status = DPM_OK;
    for (size_t first = 0, end = 0; first < extents->count && status == DPM_OK; first = end) {
        const dpm_extent *items = extents->items;
        uint64_t bytes = 0;
        for (; end < extents->count && strcmp(items[end].file, items[first].file) == 0; end++)
            bytes += dpm_count_bytes(&items[end].view);
        file_writer file = {.chunk_bytes = is_durable ? LEAST_CHUNK_BYTES : 0};
        while (is_durable && file.chunk_bytes * MOST_CHUNKS < bytes)
            file.chunk_bytes *= 2;
        if (folder)
            status = write_file(&unsynced, &file, items + first, items + end);
        if (status == DPM_OK && !add_entry(document, files, items[first].file, rank, bytes, &file))
            status = dpm_no_memory();
    }
    status = close_files(&unsynced, status);
    if (status == DPM_OK && receipt) {
        *receipt = dpm_spell_json(files);
        status = receipt->data ? DPM_OK : dpm_no_memory();
    }
    yyjson_mut_doc_free(document);
    return status;
}

/* ---- Reading ---- */

int dpm_unreadable(const char *name, int error)
{
    return dpm_fail(error == ENOENT || error == EISDIR ? DPM_ERR_DAMAGED : DPM_ERR_UNREADABLE,
                    "%s cannot be read (%s)", name, strerror(error));
}

static int open_to_read(const char *folder, const char *name, int *descriptor, uint64_t *bytes)
{
    char path[DPM_PATH_BYTES];
    struct stat details;
    *descriptor = open(dpm_join(path, folder, name), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*descriptor < 0)
        return dpm_unreadable(name, errno);
    int error = fstat(*descriptor, &details) != 0 ? errno : S_ISDIR(details.st_mode) ? EISDIR : 0;
    *bytes = error ? 0 : (uint64_t)details.st_size;
    return error ? dpm_unreadable(name, error) : DPM_OK;
}

static int read_all(int descriptor, const char *name, uint64_t offset, char *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(descriptor, data + done, size - done, (off_t)(offset + done));
        if (count == 0)
            return dpm_fail(DPM_ERR_DAMAGED, "%s ends too soon", name);
        if (count < 0 && errno != EINTR)
            return dpm_unreadable(name, errno);
        done += count > 0 ? (size_t)count : 0;
    }
    return DPM_OK;
}

int dpm_read_file(const char *folder, const char *name, size_t most_bytes, dpm_bytes *content)
{
    int descriptor;
    uint64_t bytes = 0;
    int status = open_to_read(folder, name, &descriptor, &bytes);
    *content = (dpm_bytes){NULL, bytes};
    if (status == DPM_OK && bytes > most_bytes)
        status = dpm_fail(DPM_ERR_DAMAGED, "%s has over %zu MiB", name, most_bytes >> 20);
    if (status == DPM_OK) {
        content->data = calloc(bytes + 1, 1);
        status =
            content->data ? read_all(descriptor, name, 0, content->data, bytes) : dpm_no_memory();
    }
    if (descriptor >= 0)
        close(descriptor);
    return status;
}

static uint64_t chunk_end(const dpm_file_reader *reader)
{
    const dpm_file *file = reader->file;
    uint64_t chunk = file->chunk_bytes;
    return chunk ? lesser(reader->position - reader->position % chunk + chunk, file->bytes)
                 : file->bytes;
}

/* Read at most that much of the present chunk, and say how much it was. */
static int read_slice(dpm_file_reader *reader, char *data, size_t *size)
{
    const dpm_file *file = reader->file;
    uint64_t end = chunk_end(reader);
    *size = lesser(lesser(*size, SLICE_BYTES), end - reader->position);
    reader->buffered = data == reader->buffer ? *size : 0;
    DPM_TRY(read_all(reader->descriptor, file->name, reader->position, data, *size));
    reader->position += *size;
    if (!file->checksums)
        return DPM_OK;
    reader->checksum = dpm_checksum(reader->checksum, data, *size);
    if (reader->position < end)
        return DPM_OK;
    yyjson_val *wanted = yyjson_arr_get(file->checksums, (end - 1) / file->chunk_bytes);
    if (reader->checksum != yyjson_get_uint(wanted))
        return dpm_fail(DPM_ERR_DAMAGED, "%s does not match its checksum", file->name);
    reader->checksum = 0;
    return DPM_OK;
}

static int fill_buffer(dpm_file_reader *reader)
{
    return read_slice(reader, reader->buffer, &(size_t){SLICE_BYTES});
}

static int finish_chunk(dpm_file_reader *reader)
{
    const dpm_file *file = reader->file;
    while (file && file->checksums && reader->position % file->chunk_bytes &&
           reader->position < file->bytes)
        DPM_TRY(fill_buffer(reader));
    return DPM_OK;
}

static int read_at(void *subject, uint64_t offset, void *data, size_t size)
{
    dpm_file_reader *reader = subject;
    uint64_t chunk = reader->file->chunk_bytes ? reader->file->chunk_bytes : 1;
    for (char *to = data, *end = to + size; to < end;) {
        uint64_t held = reader->position - reader->buffered;
        size_t count = (size_t)(end - to);
        if (offset >= held && offset < reader->position) {
            count = lesser(count, reader->position - offset);
            memcpy(to, reader->buffer + (offset - held), count);
        } else if (offset == reader->position && count >= SLICE_BYTES) {
            DPM_TRY(read_slice(reader, to, &count));
        } else if (offset >= held && offset / chunk == reader->position / chunk) {
            count = 0;
            DPM_TRY(fill_buffer(reader));
        } else {
            count = 0;
            DPM_TRY(finish_chunk(reader));
            reader->position = offset - offset % chunk;
            reader->buffered = 0;
        }
        to += count;
        offset += count;
    }
    return DPM_OK;
}

static void close_file(dpm_file_reader *reader)
{
    if (reader->file && reader->descriptor >= 0)
        close(reader->descriptor);
    reader->descriptor = -1;
}

static int turn_to(dpm_file_reader *reader, const dpm_file *file)
{
    if (reader->file == file)
        return DPM_OK;
    DPM_TRY(finish_chunk(reader));
    close_file(reader);
    reader->buffer = reader->buffer ? reader->buffer : malloc(SLICE_BYTES);
    if (!reader->buffer)
        return dpm_no_memory();
    reader->file = file;
    reader->position = reader->buffered = reader->checksum = 0;
    uint64_t bytes;
    DPM_TRY(open_to_read(reader->folder, file->name, &reader->descriptor, &bytes));
    if (bytes == file->bytes)
        return DPM_OK;
    return dpm_fail(DPM_ERR_DAMAGED, "%s has %" PRIu64 " bytes, not %" PRIu64, file->name, bytes,
                    file->bytes);
}

int dpm_read_items(void *reader, const dpm_file *file, uint64_t offset, const dpm_range *stored,
                   const dpm_view *target)
{
    DPM_TRY(turn_to(reader, file));
    dpm_view source;
    dpm_make_view(&source, NULL, target->item_bytes, target->axis_count, stored, NULL);
    source.first = (ptrdiff_t)offset;
    dpm_narrow(&source, target->box);
    return dpm_fill_view(&source, target, read_at, reader);
}

int dpm_check_file(dpm_file_reader *reader, const dpm_file *file, bool has_content_checked)
{
    DPM_TRY(turn_to(reader, file));
    while (has_content_checked && reader->position < file->bytes)
        DPM_TRY(fill_buffer(reader));
    return DPM_OK;
}

int dpm_close_reader(dpm_file_reader *reader, int status)
{
    status = status == DPM_OK ? finish_chunk(reader) : status;
    close_file(reader);
    free(reader->buffer);
    reader->buffer = NULL;
    return status;
}
