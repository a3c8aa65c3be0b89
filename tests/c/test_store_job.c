/* test_store_job STEPS SIZE DIRECTORY EVENT...: a job without Python, whose data is in the store.
 *
 * It resumes from the directory, and prints its data at the end. An event is STEP:WHAT:NUMBER, to
 * `resize` to that size, `save`, `kill` or `warn` the process with that id, or have it `fail`. */
#include "bindings.h"
#include "check.h"

#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

enum { LENGTH = 50000, BEADS = 10 };

static const char *const specs[] = {
    [DPM_ARRAY] = "{\"kind\":\"array\",\"dtype\":\"<i8\",\"item_bytes\":8,\"shape\":[50000],"
                  "\"axis\":0,\"halo\":1,\"periodic\":true}",
    [DPM_ROWS] = "{\"kind\":\"rows\",\"dtype\":\"<i8\",\"item_bytes\":8,\"shape\":[]}",
    [DPM_VALUE] = "{\"kind\":\"state\",\"dtype\":\"<i8\",\"item_bytes\":8,\"shape\":[]}"};
static const char *const names[] = {"ring", "beads", "step"};

static dpm_job *job;
static dpm_store store; /* in the order of the forms */
static int64_t step;
static dpm_bytes lineage;
static const char *root;
static bool is_over;

static dpm_bytes text(const char *string)
{
    return (dpm_bytes){(void *)string, strlen(string)};
}

static dpm_datum *find(dpm_store *in, dpm_form form)
{
    for (size_t i = 0; i < in->count; i++)
        if (in->data[i].spec->form == form)
            return &in->data[i];
    return NULL;
}

/* Point the store at the data that has come, or else at the first values. */
static void declare(dpm_store *filled)
{
    dpm_store made = {.rank = dpm_job_rank(job)};
    dpm_split *split;
    OK(dpm_split_grid(&(dpm_axis){LENGTH, 1, 1}, 1, (int[]){0}, dpm_job_size(job), &split));
    dpm_range box = *dpm_split_box(dpm_adopt(&made.heap, split), made.rank);
    const dpm_datum *ring = find(filled, DPM_ARRAY), *beads = find(filled, DPM_ROWS);
    size_t counts[] = {(size_t)(box.stop - box.start + 2), beads       ? beads->count
                                                           : made.rank ? 0
                                                                       : BEADS};
    if (find(filled, DPM_VALUE))
        memcpy(&step, find(filled, DPM_VALUE)->data, sizeof step);
    for (dpm_form form = DPM_ARRAY; form <= DPM_VALUE; form++) {
        dpm_datum datum = {.name = text(names[form]), .data = &step, .count = 1};
        OK(dpm_make_spec(&made, form, text(specs[form]), &datum.spec));
        if (form != DPM_VALUE) {
            int64_t *items = datum.data = dpm_adopt(&made.heap, calloc(counts[form] + 1, 8));
            const dpm_datum *come = form == DPM_ARRAY ? ring : beads;
            for (size_t i = 0; i < counts[form]; i++)
                items[i] =
                    come ? ((int64_t *)come->data)[i] : (int64_t)i + (form ? 0 : box.start - 1);
            datum.count = counts[form];
            datum.split = form == DPM_ARRAY ? split : NULL;
        }
        OK(dpm_add_datum(&made, &datum));
    }
    dpm_clear_store(filled);
    dpm_clear_store(&store);
    store = made;
}

static int compute(void)
{
    const dpm_datum *ring = &store.data[DPM_ARRAY], *beads = &store.data[DPM_ROWS];
    int64_t *padded = ring->data;
    DPM_TRY(dpm_job_update_box_halo(job, &(dpm_part){ring->split, padded, NULL}, 8, 0));
    for (size_t i = ring->count - 2; i > 0; i--)
        padded[i] = padded[i - 1] + step;
    for (size_t i = 0; i < beads->count; i++)
        ((int64_t *)beads->data)[i] += 2;
    step++;
    return DPM_OK;
}

static void save(void)
{
    char facts[400], *folder;
    snprintf(
        facts, sizeof facts,
        "{\"loop\":\"main\",\"inner\":[],\"reached\":{},\"dropped\":{},\"clock\":0,\"history\":[],"
        "\"loops\":{\"main\":{\"next_step\":%" PRId64 ",\"finished\":false,\"steps\":null,"
        "\"inner\":{}}}}",
        step);
    dpm_save *draft;
    dpm_save_options options = {.root = root, .lineage = lineage, .facts = text(facts)};
    OK(dpm_begin_save(dpm_job_world(job), &store, &options, &draft));
    OK(dpm_finish_save(draft, false, &folder));
    CHECK((folder != NULL) == (dpm_job_rank(job) == 0));
    dpm_note_save(dpm_job_world(job), 0);
    free(folder);
}

static void enter(void)
{
    dpm_note_stage(dpm_job_watchdog(job), dpm_job_rank(job) < 0 ? DPM_OUTSIDE : DPM_IN_STEPS);
}

static void move_with_change(void)
{
    dpm_store moved = {0};
    OK(dpm_move_store(dpm_job_world(job), &store, &moved));
    OK(dpm_job_commit(job, NULL));
    if (dpm_job_rank(job) >= 0) {
        declare(&moved);
        enter();
    }
    dpm_clear_store(&moved);
}

static void repair(void)
{
    dpm_store restored = {0};
    int size, witness;
    uint64_t bytes;
    dpm_note_stage(dpm_job_watchdog(job), DPM_OUTSIDE);
    OK(dpm_repair(dpm_job_guard(job), &(dpm_progress){step, step, 0}, &size));
    CHECK(size == dpm_job_size(job));
    OK(dpm_restore_snapshot(dpm_job_guard(job), &restored, &witness, &bytes));
    CHECK(bytes > 0);
    declare(&restored);
}

/* Returns the flags that the members plan for this step. Each event comes once. */
static int meet_events(char **events)
{
    int planned = 0, number;
    int64_t at;
    for (char what[16]; *events; events++) {
        if (sscanf(*events, "%" SCNd64 ":%15[a-z]:%d", &at, what, &number) != 3 || at != step)
            continue;
        if (strcmp(what, "resize") == 0)
            OK(dpm_job_resize(job, number, 1));
        if (strcmp(what, "kill") == 0 && dpm_job_id(job) == number)
            raise(SIGKILL);
        if (strcmp(what, "warn") == 0 && dpm_job_id(job) == number)
            raise(SIGTERM);
        if (strcmp(what, "fail") == 0 && dpm_job_id(job) == number)
            OK(dpm_job_fail(job, "as asked"));
        if (strcmp(what, "fail") == 0) /* and none comes back */
            pause();
        planned |= strcmp(what, "save") == 0 ? DPM_SAVE : 0;
    }
    return planned;
}

static void print_sums(void)
{
    int64_t sums[2] = {0};
    const dpm_datum *ring = &store.data[DPM_ARRAY], *beads = &store.data[DPM_ROWS];
    for (size_t i = 1; i + 1 < ring->count; i++)
        sums[0] += ((int64_t *)ring->data)[i] *
                   (dpm_split_box(ring->split, store.rank)->start + (int64_t)i - 1);
    for (size_t i = 0; i < beads->count; i++)
        sums[1] += ((int64_t *)beads->data)[i];
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INT64_T, MPI_SUM, dpm_job_comm(job));
    if (store.rank == 0)
        printf("%" PRId64 ": %" PRId64 " %" PRId64 " on %d\n", step, sums[0], sums[1],
               dpm_job_size(job));
    is_over = true;
}

static int take_step(char **events, bool has_changed)
{
    int planned = has_changed ? 0 : meet_events(events), actions;
    DPM_TRY(dpm_job_reach_safe_point(job, dpm_job_count_step(job), planned, &actions));
    if (actions & DPM_ENTER_AGAIN) {
        dpm_note_stage(dpm_job_watchdog(job), DPM_OUTSIDE);
        return dpm_job_change(job);
    }
    if (actions & (DPM_SAVE | DPM_SAVE_AND_STOP))
        save();
    if (actions & DPM_SAVE_AND_STOP) {
        print_sums();
        return DPM_OK;
    }
    if (dpm_tolerates_faults() && step % 4 == 0)
        DPM_TRY(dpm_take_snapshot(dpm_job_guard(job), &store, step, dpm_seconds()));
    return compute();
}

static void resume(void)
{
    dpm_store loaded = {0};
    dpm_loaded found = {0};
    dpm_lock *lock = NULL;
    if (dpm_job_rank(job) == 0)
        OK(dpm_lock_directory(root, 0, &lock));
    if (dpm_job_rank(job) >= 0) {
        OK(dpm_load_checkpoint(dpm_job_world(job), root, NULL, &loaded, &found));
        declare(&loaded);
        if (found.folder && store.rank == 0)
            printf("from %" PRId64 "\n", step);
    }
    dpm_unlock_directory(lock);
    lineage = found.lineage;
    OK(dpm_share_bytes(MPI_COMM_WORLD, 0, &lineage));
}

int main(int argc, char **argv)
{
    OK(dpm_init(&argc, &argv));
    root = argv[3];
    OK(dpm_job_create(MPI_COMM_WORLD, atoi(argv[2]), DPM_LEAVERS_PARK, 1, &job));
    OK(dpm_start_watchdog(dpm_job_watchdog(job),
                          (dpm_watchdog_options){.saves = true, .alerts = -1}));
    dpm_catch_signal(SIGTERM, false);
    resume();
    enter();
    bool is_protected = dpm_protect(dpm_job_recovery(job)), has_changed = false;
    while (dpm_job_state(job) != DPM_ENDED && !is_over) {
        int status = DPM_OK;
        bool is_moving = dpm_job_state(job) == DPM_MOVING;
        if (is_moving)
            move_with_change();
        else if (dpm_job_state(job) == DPM_PARKED)
            status = dpm_job_wait(job, -1);
        else if (step != atoi(argv[1]))
            status = take_step(argv + 4, has_changed);
        else
            print_sums();
        has_changed = is_moving;
        if (status == DPM_ERR_LOST)
            repair();
        else
            OK(status);
    }
    dpm_release_signal(SIGTERM);
    dpm_stop_watchdog(dpm_job_watchdog(job));
    OK(dpm_job_close(&job));
    if (!is_protected)
        return finish();
    fflush(stdout);
    _exit(0); /* MPI_Finalize would wait for the dead */
}
