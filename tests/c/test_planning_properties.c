/* What holds after any sequence of requests, on random jobs from the seed in argv[1]. */
#include "planning.h"

enum { JOBS = 200, REQUESTS = 30, LIMIT = 20 };
typedef enum { RESIZE, REMOVE, DRAIN, FIT, KINDS } request_kind;

static void list_hosts(unsigned *seed, int count, char list[64])
{
    for (int site = 0, length = 0; site < count; site++)
        length += sprintf(list + length, "%s%c:%d", site ? "," : "", 'a' + site, 1 + draw(seed, 5));
}

/* The ranks are 0 to size - 1. Survivors keep their order, and joiners follow them. */
static void check_ranks(const dpm_table *table, const int *old_ids, int old_size)
{
    int latest = -1;
    for (int rank = 0; rank < table->size; rank++) {
        const dpm_process *member = dpm_member_of(table, rank);
        int old_rank = 0;
        while (old_rank < old_size && old_ids[old_rank] != member->id)
            old_rank++;
        CHECK(member->rank == rank && (old_rank > latest || old_rank == old_size));
        latest = old_rank;
    }
}

/* A process is spawned on a host only when those before it are full, and beyond a host's slots only
 * when all are. */
static void check_spawns(const model *job, int first_new_id)
{
    const dpm_table *table = &job->table;
    for (int rank = 0; rank < table->size; rank++) {
        int site = dpm_member_of(table, rank)->site;
        if (dpm_member_of(table, rank)->id < first_new_id)
            continue;
        bool overflows = count_on(job, site, true) > table->hosts[site].slots;
        for (int other = 0; other < (overflows ? table->host_count : site); other++)
            CHECK(count_on(job, other, true) >= table->hosts[other].slots);
    }
}

/* Returns whether the request was granted. */
static bool try_request(model *job, request_kind kind, unsigned *seed)
{
    dpm_table *table = &job->table;
    int old_ids[LIMIT], old_size = table->size, first_new_id = table->next_id;
    for (int rank = 0; rank < old_size; rank++)
        old_ids[rank] = dpm_member_of(table, rank)->id;
    int size = draw(seed, LIMIT + 3), rank = draw(seed, old_size),
        site = draw(seed, table->host_count);
    char list[64] = {(char)('a' + site)};
    int status;
    if (kind == RESIZE) {
        status = plan(job, (dpm_growth){.size = size}, NULL);
        CHECK((status == DPM_OK) == (size >= 1 && size <= LIMIT));
    } else if (kind == REMOVE) {
        size = old_size - 1;
        status = dpm_plan_removal(table, &job->plan, rank);
        CHECK((status == DPM_OK) == (size > 0 && !(table->keep_root && rank == 0)));
    } else if (kind == DRAIN) {
        size = old_size - count_on(job, site, true);
        status = plan(job, (dpm_growth){.refit = DPM_DRAIN_HOSTS}, list);
    } else {
        size += size == 0;
        list_hosts(seed, site + 1, list);
        status = plan(job, (dpm_growth){.size = size, .refit = DPM_FIT_HOSTS}, list);
    }
    if (status != DPM_OK) {
        CHECK(status == DPM_ERR_ARGUMENT && !dpm_change_is_due(table, &job->plan));
        return false;
    }
    int old_count = table->process_count;
    change(job);
    CHECK(table->size == size && size <= LIMIT && table->process_count + job->exited == old_count);
    CHECK(table->processes[DPM_OWNER].id == DPM_OWNER);
    CHECK(!table->keep_root || table->processes[DPM_OWNER].rank == 0);
    CHECK(job->can_exit_early || job->exited == 0);
    CHECK(kind != REMOVE || dpm_rank_of(table, old_ids[rank]) < 0);
    CHECK(kind != DRAIN || table->hosts[site].slots == 0);
    for (int each = 0; each < table->host_count; each++) {
        int slots = table->hosts[each].slots;
        CHECK(count_on(job, each, true) <= (slots == 0 || kind == FIT ? slots : LIMIT));
    }
    check_ranks(table, old_ids, old_size);
    check_spawns(job, first_new_id);
    return true;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    unsigned seed = (unsigned)atoi(argv[1]);
    int granted[KINDS] = {0};
    for (int i = 0; i < JOBS; i++) {
        char hosts[64];
        list_hosts(&seed, 1 + draw(&seed, MOST_HOSTS), hosts);
        int count = 1 + draw(&seed, 6), size = 1 + draw(&seed, count);
        model job = launch(hosts, count, size, (dpm_leavers)draw(&seed, 3));
        job.table.keep_root = draw(&seed, 2);
        job.can_exit_early = draw(&seed, 4);
        job.reserve = draw(&seed, 3);
        if (draw(&seed, 2))
            job.plan.limit = LIMIT;
        else
            job.table.process_limit = LIMIT;
        for (int j = 0; j < REQUESTS; j++) {
            request_kind kind = (request_kind)draw(&seed, KINDS);
            granted[kind] += try_request(&job, kind, &seed);
        }
        end(&job);
    }
    for (int kind = 0; kind < KINDS; kind++)
        CHECK(granted[kind] > JOBS);
    puts("passed");
}
