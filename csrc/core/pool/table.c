/* Looking processes up in the table, and the limit on their number, which keeps a mistyped size
 * from swamping the hosts. */
#include "pool/table.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

enum { PROCESSES_PER_CORE = 64 };

int dpm_index_table(dpm_table *table)
{
    int *members = realloc(table->members, (size_t)table->process_count * sizeof *members);
    if (!members)
        return dpm_no_memory();
    table->members = members;
    table->size = 0;
    for (int i = table->process_count - 1; i >= 0; i--) {
        table->hosts[table->processes[i].site].first_process = i;
        if (table->processes[i].rank >= 0) {
            members[table->processes[i].rank] = i;
            table->size++;
        }
    }
    return DPM_OK;
}

void dpm_free_table(dpm_table *table)
{
    free(table->processes);
    free(table->hosts);
    free(table->members);
}

static int compare_id(const void *id, const void *process)
{
    return *(const int *)id - ((const dpm_process *)process)->id;
}

int dpm_pool_rank_of(const dpm_table *table, int id)
{
    /* Ids rise with the pool rank. */
    const dpm_process *found =
        bsearch(&id, table->processes, (size_t)table->process_count, sizeof *found, compare_id);
    return found ? (int)(found - table->processes) : -1;
}

int dpm_rank_of(const dpm_table *table, int id)
{
    int pool_rank = dpm_pool_rank_of(table, id);
    return pool_rank < 0 ? -1 : table->processes[pool_rank].rank;
}

int dpm_require_rank(const dpm_table *table, int rank)
{
    if (rank >= 0 && rank < table->size)
        return DPM_OK;
    return dpm_fail(DPM_ERR_ARGUMENT, "there is no rank %d: the ranks are 0 to %d", rank,
                    table->size - 1);
}

int dpm_world_asker(const dpm_table *table)
{
    return table->processes[DPM_OWNER].rank >= 0 ? DPM_OWNER : dpm_member_of(table, 0)->id;
}

int dpm_count_parked(const dpm_table *table)
{
    int count = 0;
    for (int i = 0; i < table->process_count; i++) {
        const dpm_process *process = &table->processes[i];
        count += process->rank < 0 && table->hosts[process->site].slots > 0;
    }
    return count;
}

static int64_t greater(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

void dpm_set_process_limit(dpm_table *table, int cores, int64_t allowed)
{
    int64_t slots = 0; /* at least one for each launch process */
    for (int site = 0; site < table->host_count; site++)
        slots += table->hosts[site].slots;
    /* A host without a process cannot be asked, so each counts as the largest. */
    table->cores = cores * table->host_count;
    int64_t limit = (int64_t)PROCESSES_PER_CORE * table->cores;
    limit = greater(limit, greater(slots, allowed));
    table->process_limit = limit < INT_MAX ? (int)limit : INT_MAX;
}

int dpm_check_process_count(const dpm_table *table, int64_t count)
{
    if (count <= table->process_limit)
        return DPM_OK;
    return dpm_fail(DPM_ERR_ARGUMENT,
                    "%" PRId64 " processes are above the limit of %d for %d cores. If you mean "
                    "it, start the job with DPM_MAX_SIZE=%" PRId64 " in the environment",
                    count, table->process_limit, table->cores, count);
}
