/* The files that the program writes. A set-up must not empty one that the steps add to. And when
 * the job goes back to a save, so do those files, or the steps would add their lines twice. */
#include "program.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_OUTPUTS = 128, PATH_BYTES = 1000, END_BYTES = 4096 };

/* A row of the store, so that whoever gets it after a change goes on looking after the file. */
typedef struct {
    char path[PATH_BYTES]; /* relative, if it is within the working directory */
    int64_t bytes;
    uint32_t sum_of_ends;
    uint32_t is_added_to; /* or it has only been made so far, and may give way to another */
} saved_output;

typedef struct {
    saved_output saved;
    int64_t first_step, first_bytes; /* as this process first opened it; the first may be -1 */
    struct timespec changed_at;      /* as the set-up opened it, or 0 if that has emptied it */
    bool is_set_ups, is_steps;       /* who has opened it */
    bool is_written;                 /* for certain, since Fortran opens its inputs alike */
} output;

static output outputs[MOST_OUTPUTS];
static int output_count;
static char conflict[PATH_BYTES];

static bool is_within(const char *path, const char *folder)
{
    return folder && strncmp(path, folder, strlen(folder)) == 0 && path[strlen(folder)] == '/';
}

bool dpm_find_programs_file(int descriptor, char path[PATH_MAX])
{
    const dpm_options *options = &dpm_program.options;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
    char *root = options->checkpoint ? realpath(options->checkpoint, NULL) : NULL;
    bool is_dpms = is_within(path, root) || strstr(path, "/dpm-spawn-");
    free(root);
    bool is_mpis = is_within(path, getenv("PMIX_SERVER_TMPDIR")) && strstr(path, "pmix");
    return length > 0 && !is_dpms && !is_mpis && !is_within(path, "/dev") &&
           !is_within(path, "/proc") && !is_within(path, "/sys");
}

/* Returns -1 if there is no room. */
static int find_or_add(const char *path)
{
    static int last_evicted;
    for (int i = 0; i < output_count; i++)
        if (strcmp(outputs[i].saved.path, path) == 0)
            return i;
    int place = output_count < MOST_OUTPUTS ? output_count++ : -1;
    for (int tries = 0; place < 0 && tries < MOST_OUTPUTS; tries++) {
        last_evicted = (last_evicted + 1) % MOST_OUTPUTS;
        if (!outputs[last_evicted].saved.is_added_to && !outputs[last_evicted].is_set_ups)
            place = last_evicted;
    }
    if (place >= 0) {
        memset(&outputs[place], 0, sizeof *outputs);
        memcpy(outputs[place].saved.path, path, strlen(path));
        outputs[place].first_step = -1;
    }
    return place;
}

int dpm_require_no_emptied_output(void)
{
    if (!conflict[0])
        return DPM_OK;
    return dpm_fail(
        DPM_ERR_USAGE,
        "the steps write to %s, but the set-up makes that file, and would empty it after a "
        "change. Make it within the loop, under `if (step == 0)`",
        conflict);
}

void dpm_note_output(int descriptor, int flags)
{
    char whole[PATH_MAX], folder[PATH_MAX];
    struct stat file;
    if (fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode) ||
        !dpm_find_programs_file(descriptor, whole))
        return;
    bool is_near = is_within(whole, getcwd(folder, sizeof folder));
    const char *path = is_near ? whole + strlen(folder) + 1 : whole;
    int place = strlen(path) < PATH_BYTES ? find_or_add(path) : -1;
    if (place < 0)
        return;
    output *known = &outputs[place];
    bool is_in_step = dpm_program.phase == DPM_STEPPING;
    if (dpm_program.phase < DPM_STEPPING && flags & (O_TRUNC | O_CREAT) && !(flags & O_APPEND) &&
        !known->is_set_ups) {
        known->is_set_ups = true;
        known->changed_at = file.st_size ? file.st_mtim : (struct timespec){0};
    }
    bool is_first_in_steps = is_in_step && known->first_step < 0;
    if (is_first_in_steps) {
        known->first_step = dpm_program.run.step - 1;
        known->first_bytes = file.st_size;
    }
    known->is_steps |= is_in_step || flags & O_APPEND;
    known->is_written |= (flags & O_ACCMODE) == O_WRONLY || file.st_size == 0;
    known->saved.is_added_to |= flags & O_APPEND || (is_in_step && file.st_size > 0);
    bool has_changed = file.st_mtim.tv_sec != known->changed_at.tv_sec ||
                       file.st_mtim.tv_nsec != known->changed_at.tv_nsec;
    if (is_first_in_steps && known->is_set_ups && has_changed && !conflict[0]) {
        memcpy(conflict, outputs[place].saved.path, sizeof conflict);
        if (dpm_find_sure_checks())
            dpm_note_error(dpm_require_no_emptied_output());
    }
}

/* ---- With the data ---- */

/* Of the first so many bytes of the file. */
static uint32_t sum_ends(int file, int64_t bytes)
{
    char end[END_BYTES];
    size_t size = bytes < END_BYTES ? (size_t)bytes : END_BYTES;
    uint32_t sum = 0;
    for (int side = 0; side < 2; side++)
        if (pread(file, end, size, side ? bytes - (int64_t)size : 0) == (ssize_t)size)
            sum = dpm_checksum(sum, end, size);
    return sum;
}

int dpm_add_outputs(dpm_store *store)
{
    char spec[128];
    snprintf(spec, sizeof spec,
             "{\"kind\":\"outputs\",\"dtype\":\"|V%zu\",\"item_bytes\":%zu,\"shape\":[]}",
             sizeof(saved_output), sizeof(saved_output));
    saved_output *rows = dpm_adopt(&store->heap, calloc((size_t)output_count + 1, sizeof *rows));
    dpm_datum datum = {.name = dpm_bytes_of(DPM_OUTPUTS), .data = rows, .stays = true};
    DPM_TRY(rows ? dpm_make_spec(store, DPM_ROWS, dpm_bytes_of(spec), &datum.spec)
                 : dpm_no_memory());
    for (int i = 0; i < output_count; i++) {
        saved_output *saved = &outputs[i].saved;
        int file = outputs[i].is_steps ? open(saved->path, O_RDONLY | O_CLOEXEC) : -1;
        if (file < 0)
            continue;
        saved->bytes = lseek(file, 0, SEEK_END);
        saved->sum_of_ends = sum_ends(file, saved->bytes);
        close(file);
        if (outputs[i].is_written || saved->bytes != outputs[i].first_bytes)
            rows[datum.count++] = *saved;
    }
    return dpm_add_datum(store, &datum);
}

/* Returns whether all from that offset on is now in a new file beside this one. */
static bool keep_rest(int file, const char *path, int64_t offset)
{
    char name[PATH_BYTES + 64], piece[1 << 16];
    int rest = -1;
    errno = EEXIST;
    for (int number = 1; rest < 0 && errno == EEXIST; number++) {
        int length = snprintf(name, sizeof name, "%s.cut-at-%" PRId64, path, offset);
        if (number > 1)
            snprintf(name + length, sizeof name - (size_t)length, ".%d", number);
        rest = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    }
    ssize_t size = 1;
    while (rest >= 0 && (size = pread(file, piece, sizeof piece, offset)) > 0 &&
           write(rest, piece, (size_t)size) == size)
        offset += size;
    return rest >= 0 && close(rest) == 0 && size == 0;
}

/* One that begins otherwise than it did has been written anew, and will be again. */
static int cut_back(const char *path, int64_t bytes, const uint32_t *sum_of_ends)
{
    int file = open(path, O_RDWR | O_CLOEXEC), status = DPM_OK;
    if (file < 0)
        return DPM_OK;
    flock(file, LOCK_EX); /* several members may know it */
    bool has_grown =
        lseek(file, 0, SEEK_END) > bytes && (!sum_of_ends || sum_ends(file, bytes) == *sum_of_ends);
    if (has_grown && !(keep_rest(file, path, bytes) && ftruncate(file, bytes) == 0))
        status = dpm_fail(DPM_ERR_USAGE, "%s cannot be cut back to step %" PRId64 ": %s", path,
                          dpm_program.run.step, strerror(errno));
    else if (has_grown)
        dpm_say("cut %s back to the saved step. The rest is beside it", path);
    close(file);
    return status;
}

int dpm_adopt_outputs(bool has_gone_back)
{
    const dpm_datum *datum = dpm_find_held(DPM_OUTPUTS);
    bool is_fine =
        datum && datum->spec->form == DPM_ROWS && datum->spec->unit_bytes == sizeof(saved_output);
    int status = DPM_OK;
    for (int i = 0; has_gone_back && status == DPM_OK && i < output_count; i++) {
        if (outputs[i].first_step < dpm_program.run.step || !outputs[i].saved.is_added_to)
            continue;
        status = cut_back(outputs[i].saved.path, outputs[i].first_bytes, NULL);
    }
    for (size_t i = 0; is_fine && status == DPM_OK && i < datum->count; i++) {
        saved_output saved = ((const saved_output *)datum->data)[i];
        saved.path[PATH_BYTES - 1] = '\0';
        int place = find_or_add(saved.path);
        if (place >= 0) {
            outputs[place].is_steps = outputs[place].is_written = true;
            outputs[place].saved.is_added_to |= saved.is_added_to;
        }
        if (has_gone_back)
            status = cut_back(saved.path, saved.bytes, &saved.sum_of_ends);
    }
    return has_gone_back ? dpm_agree(dpm_program.world, "resume(outputs)", 0, status, 0) : status;
}
