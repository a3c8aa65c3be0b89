/* Messages between members outside the votes, and the first of them: the alarm, by which a member
 * that has stopped tells everyone. All are synchronous sends, so that dpm_settle can tell when none
 * is in flight. */
#include "base/wait.h"
#include "world/private.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    int code;
    char text[DPM_ALARM_BYTES];
} alarm_message;

/* The first cause stands, except that a failure explains being out of step. */
static bool record(dpm_watch *watch, int code, const char *reason)
{
    if (watch->broken != DPM_OK && (code != DPM_ERR_MEMBER || watch->broken == DPM_ERR_MEMBER))
        return false;
    snprintf(watch->reason, sizeof watch->reason, "%s", reason);
    watch->broken = code;
    return true;
}

void dpm_watch_send(dpm_world *world, int rank, int tag, const void *data, int size)
{
    dpm_watch *watch = &world->watch;
    if (!watch->listening)
        return;
    char *copy = dpm_queue_add(&watch->sent, data, (size_t)size);
    int first = rank == DPM_OTHERS ? 0 : rank, end = rank == DPM_OTHERS ? world->size : rank + 1;
    for (int peer = first; peer < end; peer++) {
        if (peer == world->rank)
            continue;
        MPI_Request *request = copy ? dpm_requests_add(&watch->sends) : NULL;
        if (request)
            MPI_Issend(copy, size, MPI_BYTE, peer, tag, world->inner, request);
        else
            record(watch, DPM_ERR_MEMORY, "out of memory for a message to another member");
    }
}

bool dpm_watch_receive(const dpm_world *world, int tag, void *data, int size)
{
    dpm_expected expected = {.comm = world->inner, .source = MPI_ANY_SOURCE, .tag = tag};
    bool found = false;
    return dpm_test_arrival(&expected, &found) == DPM_OK && found &&
           MPI_Recv(data, size, MPI_BYTE, expected.status.MPI_SOURCE, tag, expected.comm,
                    MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

static void sound(dpm_world *world, int code)
{
    alarm_message alarm = {.code = code};
    memcpy(alarm.text, world->watch.reason, strnlen(world->watch.reason, sizeof alarm.text - 1));
    dpm_watch_send(world, DPM_OTHERS, DPM_TAG_ALARM, &alarm, sizeof alarm);
}

void dpm_sound_alarm(dpm_world *world, int code, const char *reason)
{
    /* A member that fails has told the others itself. */
    if (record(&world->watch, code, reason) && code != DPM_ERR_MEMBER)
        sound(world, code);
}

void dpm_read_alarms(dpm_world *world)
{
    for (alarm_message alarm; dpm_watch_receive(world, DPM_TAG_ALARM, &alarm, sizeof alarm);)
        record(&world->watch, alarm.code, alarm.text);
}

void dpm_report_failure(dpm_world *world, const char *reason)
{
    dpm_watch *watch = &world->watch;
    pthread_mutex_lock(&watch->lock);
    if (!watch->failed) {
        snprintf(watch->reason, sizeof watch->reason, "rank %d failed: %s", world->rank,
                 reason ? reason : "no reason given");
        watch->failed = world->votes.used = true;
        watch->broken = DPM_ERR_MEMBER;
        sound(world, DPM_ERR_MEMBER);
    }
    pthread_mutex_unlock(&watch->lock);
}
