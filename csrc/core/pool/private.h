/* What the pool's files need of each other. Each uses only those listed before it. */
#ifndef DPM_POOL_PRIVATE_H
#define DPM_POOL_PRIVATE_H

#include "pool/pool.h"

/* Tags on the pool. Open MPI's MPI_Comm_create_group sends with its caller's. */
enum { DPM_TAG_REQUEST = 1, DPM_TAG_ORDER, DPM_TAG_CREATE, DPM_TAG_WELCOME, DPM_TAG_ALIGN };

/* ---- admission.c ---- */

/* Set the clocks of those in `comm` that have none. Collective. The caller frees *clocks. */
int dpm_align_pool(MPI_Comm comm, dpm_clock_model own, dpm_clock_model **clocks);

/* Add the owner's admission.batch to the pool as parked. Both halves are collective over the pool,
 * and no other change may come between them. The third is the newcomers' side of both. */
int dpm_start_admission(dpm_pool *pool, bool in_background);
int dpm_finish_admission(dpm_pool *pool);
int dpm_seek_admission(dpm_pool *pool, const char *port);

/* ---- orders.c ---- */

/* Send a message to those pool ranks, and wake them. Local. */
int dpm_send_to(dpm_pool *pool, const dpm_pool_message *message, const int *peers, int count,
                int tag);

/* Move a message that has come for this process to the end of the backlog. Local. */
int dpm_receive(dpm_pool *pool, bool *found);
int dpm_source_of_orders(const dpm_pool *pool, int pool_rank);

/* Hand an order on, and obey it. The owner gives one in this way. */
int dpm_obey(dpm_pool *pool, const dpm_pool_message *order);

/* ---- spawns.c and owner.c. For the owner alone, and each may give orders. ---- */

/* Spawn or admit processes for a DPM_REQUEST_SPARES. */
int dpm_provide_spares(dpm_pool *pool, const dpm_pool_message *request);

/* Finish the admission that has begun, or send the running batch away, if there is one. */
int dpm_admit_batch(dpm_pool *pool, bool by_notice);
void dpm_dismiss_batch(dpm_pool *pool);

int dpm_serve(dpm_pool *pool, const dpm_pool_message *request);

#endif
