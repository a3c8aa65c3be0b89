/* What would make a change alter the answer, as far as it can be seen from outside the program. */
#include "program.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Output files, which the next entry would open again and empty ---- */

enum { MOST_INHERITED = 256 };
static struct stat inherited[MOST_INHERITED];
static int inherited_count;

/* Call `visit` for each regular file that is open for writing and not for appending. */
static int visit_outputs(int (*visit)(int descriptor, const struct stat *file))
{
    DIR *listing = opendir("/proc/self/fd");
    int status = DPM_OK;
    while (listing && status == DPM_OK) {
        const struct dirent *entry = readdir(listing);
        if (!entry)
            break;
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        struct stat file;
        if (descriptor <= STDERR_FILENO || fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode))
            continue;
        int flags = fcntl(descriptor, F_GETFL);
        if (flags >= 0 && (flags & O_ACCMODE) != O_RDONLY && !(flags & O_APPEND) && file.st_nlink)
            status = visit(descriptor, &file);
    }
    if (listing)
        closedir(listing);
    return status;
}

static int inherit(int descriptor, const struct stat *file)
{
    (void)descriptor;
    if (inherited_count < MOST_INHERITED)
        inherited[inherited_count++] = *file;
    return DPM_OK;
}

void dpm_note_open_files(void)
{
    visit_outputs(inherit);
}

static int refuse_output(int descriptor, const struct stat *file)
{
    for (int i = 0; i < inherited_count; i++)
        if (inherited[i].st_dev == file->st_dev && inherited[i].st_ino == file->st_ino)
            return DPM_OK;
    char path[PATH_MAX];
    if (!dpm_find_programs_file(descriptor, path))
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE,
                    "%s stays open for writing between steps, so after a change the program would "
                    "open it again and overwrite it. Open it for appending in the step that writes "
                    "to it, and close it there%s",
                    path, dpm_program.is_fortran ? ". Open an input with action='read'" : "");
}

/* ---- Values ---- */

static uint32_t sum_value(const dpm_datum *datum, uint32_t sum)
{
    dpm_item_type type = dpm_type_of_spec(datum->spec);
    size_t bytes = datum->spec->form == DPM_VALUE ? datum->spec->unit_bytes : 0;
    size_t used = dpm_used_bytes(type);
    if (used == (size_t)type.bytes)
        return dpm_checksum(sum, datum->data, bytes);
    for (size_t at = 0; at < bytes; at += (size_t)type.bytes)
        sum = dpm_checksum(sum, (const char *)datum->data + at, used);
    return sum;
}

static int name_differing_value(const dpm_store *store)
{
    MPI_Comm comm = dpm_job_describe(dpm_program.job).inner;
    for (const dpm_datum *datum = store->data; datum < store->data + store->count; datum++) {
        uint32_t own = sum_value(datum, 0), first = own;
        DPM_TRY(DPM_MPI(MPI_Bcast(&first, 1, MPI_UINT32_T, 0, comm)));
        int problem = DPM_OK;
        bool is_bytes = datum->spec->dtype[0] == '|' && !dpm_program.is_fortran;
        if (own != first)
            problem =
                dpm_fail(DPM_ERR_USAGE,
                         "\"%s\" differs between ranks 0 and %d before step %" PRId64
                         ", but dpm_keep is for values that are equal on all members. Reduce "
                         "or broadcast it, or keep each member's own with dpm_keep_rows%s",
                         (const char *)datum->name.data, store->rank, dpm_program.run.step,
                         is_bytes ? ". If it is a struct, clear its padding with memset" : "");
        DPM_TRY(dpm_share_error(comm, problem));
    }
    return DPM_OK;
}

int dpm_inspect(const dpm_store *store, int checks)
{
    int problem = checks & DPM_CHECK_COMM_WORLD ? dpm_require_no_comm_world() : DPM_OK;
    if (problem == DPM_OK && checks & DPM_CHECK_FILES)
        problem = visit_outputs(refuse_output);
    if (problem == DPM_OK && checks & DPM_CHECK_FILES)
        problem = dpm_require_no_emptied_output();
    problem = problem == DPM_OK ? dpm_require_no_traffic() : problem;
    uint32_t sum = 0;
    for (size_t i = 0; i < store->count; i++)
        sum = sum_value(&store->data[i], sum);
    int status = dpm_agree(dpm_program.world, "the checks of a change", sum, problem, 0);
    return status == DPM_ERR_ARGUMENT ? name_differing_value(store) : status;
}
