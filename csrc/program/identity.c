/* What makes two processes runs of the same program: the executable's bytes, and the arguments.
 * Both come from /proc, which has them also for Fortran, and after the file has been replaced. */
#include "program.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static int fail_to_read(const char *path)
{
    return dpm_fail(DPM_ERR_IO, "%s cannot be read: %s", path, strerror(errno));
}

static int read_command(char ***words)
{
    static const char path[] = "/proc/self/cmdline";
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_to_read(path);
    char **list = NULL, **longer;
    for (size_t count = 0; (longer = dpm_extend((void *)list, count, sizeof *list)); count++) {
        list = longer;
        list[count] = NULL;
        if (getdelim(&list[count], &(size_t){0}, '\0', file) < 0) {
            free(list[count]);
            list[count] = NULL;
            break;
        }
    }
    fclose(file);
    *words = list;
    if (!longer || !list[0])
        return dpm_no_memory();
    free(list[0]);
    list[0] = realpath("/proc/self/exe", NULL);
    return list[0] ? DPM_OK : fail_to_read("the program's own file");
}

int dpm_own_command(const char *const **command)
{
    static char **words;
    if (!words)
        DPM_TRY(read_command(&words));
    *command = (const char *const *)words;
    return DPM_OK;
}

static int sum_code(uint32_t *sum)
{
    char piece[1 << 16];
    int file = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? -1 : 0;
    while (file >= 0 && (size = read(file, piece, sizeof piece)) > 0)
        *sum = dpm_checksum(*sum, piece, (size_t)size);
    int status = size < 0 ? fail_to_read("the program's own file") : DPM_OK;
    if (file >= 0)
        close(file);
    return status;
}

int dpm_own_identity(dpm_identity *identity)
{
    static dpm_identity own;
    static bool is_known;
    const char *const *command;
    if (!is_known) {
        own = (dpm_identity){0};
        DPM_TRY(dpm_own_command(&command));
        DPM_TRY(sum_code(&own.code));
        for (command++; *command; command++) {
            uint32_t index = own.argument_count++;
            uint32_t *sum =
                &own.arguments[index < DPM_COMPARED_ARGUMENTS ? index : DPM_COMPARED_ARGUMENTS - 1];
            *sum = dpm_checksum(*sum, *command, strlen(*command) + 1);
        }
    }
    is_known = true;
    *identity = own;
    return DPM_OK;
}

int dpm_compare_identity(const dpm_identity *other)
{
    dpm_identity own;
    DPM_TRY(dpm_own_identity(&own));
    if (own.code != other->code)
        return dpm_fail(DPM_ERR_USAGE, "this is another program, or another build of it");
    if (own.argument_count != other->argument_count)
        return dpm_fail(DPM_ERR_USAGE,
                        "the number of the program's arguments was %" PRIu32
                        ", but is now %" PRIu32,
                        other->argument_count, own.argument_count);
    for (int i = 0; i < DPM_COMPARED_ARGUMENTS; i++)
        if (own.arguments[i] != other->arguments[i])
            return dpm_fail(DPM_ERR_USAGE, "the program's argument %d%s differs", i + 1,
                            i + 1 == DPM_COMPARED_ARGUMENTS ? " or a later one" : "");
    return DPM_OK;
}
