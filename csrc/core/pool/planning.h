/* Planning: from the table and a request to who computes, parks, exits or is spawned where.
 *
 * Every function here is local and calls no MPI, so processes that give it equal arguments come to
 * equal results. The members draft a plan and adopt it. When it is due, the owner turns it into
 * roles, and every process applies those to its table. */
#ifndef DPM_PLANNING_H
#define DPM_PLANNING_H

#include "pool/queue.h"
#include "pool/refit_kind.h"
#include "pool/table.h"

/* A request for a size, which may also be a smaller one. */
typedef struct {
    int size;
    bool requested;   /* by one member or from outside, and not in a collective call */
    bool is_confined; /* to the hosts that are named */
    dpm_refit refit;
    int ticket; /* the number of an outside request */
} dpm_growth;

/* The next change. It owns its two lists. */
typedef struct {
    int size;                   /* 0 for none */
    bool exact;                 /* the size was asked for as such, not as more or fewer */
    int *leavers, leaver_count; /* ids */
    int *joiners, joiner_count;
    dpm_growth growth; /* it has a size only while it waits for processes to be spawned */
    int limit;
    char limit_reason[256];
} dpm_plan;

/* ---- placement.c ---- */

enum { DPM_UNMOVED, DPM_LEAVING, DPM_JOINING };
typedef struct {
    int *loads;  /* by site: the members afterwards. The caller frees it, which frees all three */
    int *wanted; /* by site: the joiners, parked or yet to be spawned */
    int *roles;  /* by pool rank */
    int missing; /* yet to be spawned, if positive */
} dpm_placement;

/* Place a growth, with the plan's leavers and its first `kept` joiners. *placement is {0} or an
 * earlier result, which this replaces. */
int dpm_place(const dpm_table *table, const dpm_plan *plan, const dpm_growth *growth, int kept,
              dpm_placement *placement);

/* The site for one more process, given so many on each host. */
int dpm_choose_site(const dpm_table *table, const dpm_growth *growth, const int *loads);

/* ---- plan.c. A refusal leaves the plan as it was. ---- */

int dpm_planned_size(const dpm_table *table, const dpm_plan *plan);
bool dpm_change_is_due(const dpm_table *table, const dpm_plan *plan);

/* Whether a collective call has planned to drain or fit hosts. */
static inline bool dpm_plans_refit(const dpm_plan *plan)
{
    return plan->growth.refit != DPM_KEEP_HOSTS && !plan->growth.requested;
}

/* Forget the plan, but for a growth that is still `awaited`. */
void dpm_clear_plan(dpm_plan *plan, dpm_growth awaited);

/* DPM_ERR_ARGUMENT for a size that the world may not have; and if that rank may not leave when
 * `staying` members would be left. */
int dpm_check_size(const dpm_table *table, const dpm_plan *plan, int64_t size);
int dpm_check_removal(const dpm_table *table, int rank, int staying);

int dpm_plan_removal(const dpm_table *table, dpm_plan *plan, int rank);

typedef enum {
    DPM_AFRESH,  /* an exact size, whose joiners are chosen anew */
    DPM_BY_MORE, /* more or fewer than are planned */
    DPM_AGAIN    /* the awaited growth, now that processes have come */
} dpm_resize_kind;

/* Check a growth and place it, as dpm_place does. Then make it the plan, in which it stays awaited
 * if processes are missing. */
int dpm_draft_plan(const dpm_table *table, const dpm_plan *plan, const dpm_growth *growth,
                   dpm_resize_kind how, dpm_placement *placement);
int dpm_adopt_draft(const dpm_table *table, dpm_plan *plan, dpm_growth growth, dpm_resize_kind how,
                    const dpm_placement *placement);

/* ---- refit.c ---- */

/* Edit `hosts`, a copy of the table's, for a growth that is confined to the hosts of `list`, drains
 * them or fits them. A growth without a size gets one. */
int dpm_edit_hosts(const dpm_table *table, const dpm_plan *plan, const char *list, dpm_host *hosts,
                   dpm_growth *growth);

/* Take `planned` and `is_named` from such a copy. */
void dpm_copy_host_plans(dpm_table *table, const dpm_host *hosts);

/* ---- roles.c ---- */

typedef enum { DPM_JOINS, DPM_PARKS, DPM_EXITS } dpm_role;

/* Neighbours in the pool that get one role, so that an order is short however many it moves. */
typedef struct {
    int first, count;
    dpm_role role;
} dpm_role_run;

/* A change that is due, with what the owner alone knows. */
typedef struct {
    int size;
    const int *ids; /* of the leavers, and then of the joiners */
    int leaver_count, joiner_count;
    dpm_growth growth;
    int reserve;
    bool can_exit_early, survives_exits_across_hosts; /* of this MPI */
    dpm_queue *warnings;                              /* about leavers that cannot exit */
} dpm_due_change;

/* Whether a change with that growth empties the host. */
bool dpm_drains(const dpm_table *table, const dpm_growth *growth, int site);

/* Fill `runs`, which has room for one for each process, and return their number. */
int dpm_assign_roles(const dpm_table *table, const dpm_due_change *change, dpm_role_run *runs);

/* Who took part in a change: the old members, and then the joiners. */
typedef struct {
    int old_size, count;
    int *pool_ranks; /* the caller frees it, which frees all three */
    int *new_ranks;  /* -1 for a leaver */
    int *exits;      /* by pool rank, 0 or 1 */
    bool has_exits;
} dpm_movers;

/* Begin the next generation: give the processes their new ranks, and the hosts their new slots.
 * The table must then be indexed. *movers is {0} or an earlier result, which this replaces. */
int dpm_apply_roles(dpm_table *table, const dpm_growth *growth, const dpm_role_run *runs,
                    int run_count, dpm_movers *movers);

#endif
