/* Bringing the next turn of the votes forward when steps become slow: a recall.
 *
 * A turn is set many fast steps ahead. If rank 0 has not reached it in time:
 *
 *   rank 0                    every member
 *   hold               ->     begins no further step
 *                      <-     the last step that it has reached
 *   resume             ->     turns at the step after the latest of those, and then at each step
 *
 * No member has begun that step, so all turn there.
 * Cost: 3 (p - 1) messages for a recall, and none without one. */
#include "world/private.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    enum { HOLD, HELD, RESUME } kind;
    int recall; /* its number: an answer can outlast a world that has stopped */
    int64_t tick;
} recall_message;

void dpm_set_gate(dpm_pace *pace)
{
    int64_t next = pace->turn_tick < pace->recall_tick ? pace->turn_tick : pace->recall_tick;
    pace->gate = pace->is_held ? 0 : next;
}

/* A step stores its tick and then reads the gate, with no fence between them. This supplies the
 * fence, so that the step either sees the closed gate or has its tick seen here. Where the kernel
 * lacks the call, a nap outlasts any store that is on its way. */
static int64_t hold(dpm_pace *pace)
{
    pace->is_held = true;
    dpm_set_gate(pace);
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return pace->tick;
}

void dpm_end_hold(dpm_pace *pace, int64_t tick)
{
    pace->is_held = false;
    pace->recall_tick = tick;
    dpm_set_gate(pace);
}

static void count_held(dpm_world *world, int64_t tick)
{
    dpm_pace *pace = &world->pace;
    pace->latest_tick = tick > pace->latest_tick ? tick : pace->latest_tick;
    if (--pace->unanswered > 0)
        return;
    recall_message message = {RESUME, pace->recall, pace->latest_tick + 1};
    dpm_watch_send(world, DPM_OTHERS, DPM_TAG_RECALL, &message, sizeof message);
    dpm_end_hold(pace, message.tick);
}

void dpm_begin_recall(dpm_world *world)
{
    dpm_pace *pace = &world->pace;
    pace->may_recall = false;
    pace->unanswered = world->size;
    pace->latest_tick = 0;
    recall_message message = {HOLD, ++pace->recall, 0};
    dpm_watch_send(world, DPM_OTHERS, DPM_TAG_RECALL, &message, sizeof message);
    count_held(world, hold(pace));
}

bool dpm_read_recalls(dpm_world *world)
{
    dpm_pace *pace = &world->pace;
    for (recall_message message;
         dpm_watch_receive(world, DPM_TAG_RECALL, &message, sizeof message);) {
        if (world->watch.broken != DPM_OK)
            continue;
        if (message.kind == HOLD) {
            recall_message answer = {HELD, message.recall, hold(pace)};
            dpm_watch_send(world, 0, DPM_TAG_RECALL, &answer, sizeof answer);
        } else if (message.kind == RESUME) {
            dpm_end_hold(pace, message.tick);
        } else if (message.recall == pace->recall && pace->unanswered > 0) {
            count_held(world, message.tick);
        }
    }
    return pace->unanswered > 0 && world->watch.broken == DPM_OK;
}
