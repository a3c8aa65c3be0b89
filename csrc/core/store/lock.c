/* The lock on a directory of checkpoints. It turns a second job away as that starts. */
#include "base/wait.h"
#include "store/private.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const struct timespec between_tries = {.tv_nsec = 2000000};

struct dpm_lock {
    int descriptor;
    char path[DPM_PATH_BYTES];
    const char *root; /* while it is being taken */
};

int dpm_make_folders(const char *path)
{
    char above[DPM_PATH_BYTES];
    struct stat details;
    dpm_join(above, path, "");
    for (char *slash = above; (slash = strchr(slash + (*slash != '\0'), '/')); *slash = '/') {
        *slash = '\0';
        if (stat(above, &details) != 0 && mkdir(above, 0777) != 0 && errno != EEXIST)
            return dpm_io_error(above);
    }
    errno = EEXIST;
    return stat(path, &details) == 0 && S_ISDIR(details.st_mode) ? DPM_OK : dpm_io_error(path);
}

/* Shared file systems keep a record lock across nodes, where flock may stop at the node. This kind
 * belongs to the open file, so it holds if the program opens and closes the file too. */
static int set_lock(const dpm_lock *lock, short kind)
{
    struct flock whole = {.l_type = kind, .l_whence = SEEK_SET};
    return fcntl(lock->descriptor, F_OFD_SETLK, &whole) == 0 ? 0 : errno;
}

/* Another job may have removed the file since it was opened, and made a new one. */
static bool is_still_there(const dpm_lock *lock)
{
    struct stat opened, named;
    return fstat(lock->descriptor, &opened) == 0 && stat(lock->path, &named) == 0 &&
           opened.st_ino == named.st_ino && opened.st_dev == named.st_dev;
}

/* Where the file system has no locks, the job goes on without. */
static int try_lock(dpm_lock *lock, bool *is_held)
{
    for (;;) {
        lock->descriptor = open(lock->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (lock->descriptor < 0) {
            dpm_io_error(lock->path);
            return dpm_fail(DPM_ERR_ARGUMENT, "checkpoint='%s' cannot be written to: %s",
                            lock->root, dpm_error_message());
        }
        int error = set_lock(lock, F_WRLCK);
        bool is_taken = error == EAGAIN || error == EACCES;
        *is_held = !is_taken && error != ESTALE && (error || is_still_there(lock));
        if (*is_held)
            return DPM_OK;
        close(lock->descriptor);
        if (is_taken)
            return DPM_OK;
    }
}

static int try_again(void *lock, bool *is_held)
{
    nanosleep(&between_tries, NULL);
    return try_lock(lock, is_held);
}

static int take(dpm_lock *lock, double seconds)
{
    if (dpm_make_folders(lock->root) != DPM_OK)
        return dpm_fail(DPM_ERR_ARGUMENT, "checkpoint='%s' cannot be a directory: %s", lock->root,
                        dpm_error_message());
    bool is_held = false;
    DPM_TRY(try_lock(lock, &is_held));
    int status = is_held ? DPM_OK : DPM_ERR_TIMEOUT;
    if (!is_held && seconds > 0) {
        dpm_say("waiting up to %g s for the file system to free %s", seconds, lock->path);
        status = dpm_wait(&(dpm_waiting){.test = try_again,
                                         .subject = lock,
                                         .patience = DPM_SLEEP,
                                         .deadline = dpm_seconds() + seconds,
                                         .interruptible = true});
    }
    if (status != DPM_ERR_TIMEOUT)
        return status;
    return dpm_fail(DPM_ERR_USAGE, "another job is keeping its checkpoints in %s", lock->root);
}

int dpm_lock_directory(const char *root, double seconds, dpm_lock **lock)
{
    *lock = calloc(1, sizeof **lock);
    if (!*lock)
        return dpm_no_memory();
    (*lock)->root = root;
    dpm_join((*lock)->path, root, "dpm.lock");
    int status = take(*lock, seconds);
    if (status != DPM_OK) {
        free(*lock);
        *lock = NULL;
    }
    return status;
}

void dpm_unlock_directory(dpm_lock *lock)
{
    if (!lock)
        return;
    if (is_still_there(lock))
        unlink(lock->path);
    set_lock(lock, F_UNLCK); /* a fork may share the file */
    close(lock->descriptor);
    free(lock);
}
