/* A master adds seven named workers one at a time, then removes rank 1 three times.
 * It spawns itself as the worker. */
#include <dpm.h>

#include <stdio.h>
#include <time.h>

static void check(int status)
{
    if (status != DPM_OK) {
        fprintf(stderr, "%s\n", dpm_error_message());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* Every member does this after each change, on the new communicator. */
static void roll_call(const dpm_job *job)
{
    int one = 1, present = 0;
    MPI_Reduce(&one, &present, 1, MPI_INT, MPI_SUM, 0, dpm_job_comm(job));
    if (dpm_job_rank(job) != 0)
        return;
    printf("%d members:", present);
    for (int rank = 0; rank < dpm_job_size(job); rank++) {
        dpm_member member;
        check(dpm_job_member(job, rank, &member));
        printf(" %s", member.name);
    }
    printf("\n");
    fflush(stdout);
}

static void master(dpm_job *job, const char *program)
{
    const char *names[] = {"alder", "birch", "cedar", "elm", "fir", "hazel", "larch"};
    const char *command[] = {program, NULL};
    for (int i = 0; i < 7; i++) {
        check(dpm_job_spawn(job, command, 1, &names[i]));
        roll_call(job);
    }
    for (int i = 0; i < 3; i++) {
        check(dpm_job_evict(job, 1));
        roll_call(job);
    }
    for (int rank = 1; rank < dpm_job_size(job); rank++)
        MPI_Send(NULL, 0, MPI_INT, rank, 0, dpm_job_comm(job));
}

static void worker(dpm_job *job)
{
    while (dpm_job_state(job) == DPM_ACTIVE) {
        int stop = 0, changed = 0;
        MPI_Iprobe(0, 0, dpm_job_comm(job), &stop, MPI_STATUS_IGNORE);
        if (stop) {
            MPI_Recv(NULL, 0, MPI_INT, 0, 0, dpm_job_comm(job), MPI_STATUS_IGNORE);
            return;
        }
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL); /* a piece of work */
        check(dpm_job_poll(job, &changed));
        if (changed && dpm_job_state(job) == DPM_ACTIVE)
            roll_call(job);
    }
}

int main(int argc, char **argv)
{
    dpm_job *job = NULL;
    check(dpm_init(&argc, &argv));
    if (dpm_spawned()) {
        check(dpm_job_join(&job));
        roll_call(job);
    } else {
        check(dpm_job_create(MPI_COMM_WORLD, 0, DPM_LEAVERS_AUTO, 0, &job));
    }
    if (dpm_job_rank(job) == 0)
        master(job, argv[0]);
    else
        worker(job);
    check(dpm_job_close(&job));
    MPI_Finalize();
    return 0;
}
