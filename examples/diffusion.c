/* Diffusion on a ring, in C, through 1, 3 and 2 members. It spawns itself. */
#include <dpm.h>

#include <stdio.h>
#include <stdlib.h>

enum { POINTS = 1000, STEPS = 300 };
static const dpm_layout layout = {
    .outer = 1, .length = POINTS, .row_bytes = sizeof(double), .halo = 1, .periodic = 1};

static void check(int status)
{
    if (status != DPM_OK) {
        fprintf(stderr, "%s\n", dpm_error_message());
        MPI_Abort(MPI_COMM_WORLD, 1);
        exit(1);
    }
}

static dpm_range own_rows(const dpm_job *job)
{
    return dpm_block(POINTS, dpm_job_size(job), dpm_job_rank(job));
}

static double *new_block(const dpm_job *job)
{
    dpm_range rows = own_rows(job);
    return dpm_job_rank(job) < 0 ? NULL
                                 : calloc((size_t)(rows.stop - rows.start) + 2, sizeof(double));
}

static void relax(double *u, int64_t count)
{
    double left = u[0];
    for (int64_t i = 1; i <= count; i++) {
        double here = u[i];
        u[i] = (left + 2 * here + u[i + 1]) / 4;
        left = here;
    }
}

static void report(dpm_job *job, const double *u)
{
    static double whole[POINTS];
    check(dpm_job_gather(job, &layout, u, whole, 0));
    if (dpm_job_rank(job) == 0)
        printf("%d members after %d changes: u[990] = %.17g\n", dpm_job_size(job),
               dpm_job_generation(job), whole[990]);
}

int main(int argc, char **argv)
{
    dpm_job *job = NULL;
    double *u = NULL;
    int step = 0;
    check(dpm_init(&argc, &argv));
    if (dpm_spawned()) {
        check(dpm_job_join(&job));
    } else {
        check(dpm_job_create(MPI_COMM_WORLD, 1, DPM_LEAVERS_AUTO, 0, &job));
        check(dpm_job_set_command(job, (const char *[]){argv[0], NULL}, 0));
        u = new_block(job);
        if (u)
            u[1] = 1000;
    }

    while (step < STEPS && dpm_job_state(job) < DPM_EXITED) {
        int due = 0;
        if (dpm_job_state(job) == DPM_PARKED) {
            check(dpm_job_wait(job, -1));
        } else if (dpm_job_state(job) == DPM_MOVING) {
            double *moved = new_block(job);
            check(dpm_job_broadcast(job, &step, sizeof step));
            check(dpm_job_move(job, &layout, u, moved));
            check(dpm_job_commit(job, NULL));
            free(u);
            u = moved;
        } else {
            if (step == 100 || step == 200)
                check(dpm_job_resize(job, step == 100 ? 3 : 2, 1));
            check(dpm_job_step(job, &due));
            if (due) {
                check(dpm_job_change(job));
                continue;
            }
            check(dpm_job_update_halo(job, &layout, u, 0));
            relax(u, own_rows(job).stop - own_rows(job).start);
            step++;
        }
    }
    if (dpm_job_state(job) == DPM_ACTIVE)
        report(job, u);
    free(u);
    check(dpm_job_close(&job));
    MPI_Finalize();
    return 0;
}
