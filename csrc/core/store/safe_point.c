/* The place between two steps where the members agree to go on, save, enter again or stop. Rank 0
 * watches the clocks, and what it finds reaches the others as a flag. */
#include "base/wait.h"
#include "store/guard.h"

#include <math.h>

static const double most_share = 0.05; /* of the run's time; slower saves lengthen the interval */

void dpm_pace_saves(dpm_world *world, double interval_seconds)
{
    world->saves = (dpm_save_pace){interval_seconds, interval_seconds, false};
    world->saves_paced_at = dpm_seconds();
}

void dpm_owe_save(dpm_world *world)
{
    world->saves.is_owed = true;
}

void dpm_note_save(dpm_world *world, double seconds_taken)
{
    world->saves.is_owed = false;
    world->saves.wait_seconds = fmax(world->saves.interval_seconds, seconds_taken / most_share);
    world->saves_paced_at = dpm_seconds();
}

dpm_save_pace dpm_export_pace(const dpm_world *world)
{
    dpm_save_pace pace = world->saves;
    pace.wait_seconds -= dpm_seconds() - world->saves_paced_at;
    return pace;
}

void dpm_import_pace(dpm_world *world, dpm_save_pace pace)
{
    world->saves = pace;
    world->saves_paced_at = dpm_seconds();
}

static void watch_clocks(dpm_world *world, const dpm_guard *guard, int actions)
{
    if (!(actions & DPM_SAVE) && world->saves.interval_seconds > 0 &&
        dpm_export_pace(world).wait_seconds < 0)
        dpm_raise_flags(world, DPM_SAVE);
    if (!(actions & DPM_SNAPSHOT) && guard->whole.number && dpm_seconds() > guard->due_at)
        dpm_raise_flags(world, DPM_SNAPSHOT);
}

int dpm_decide(dpm_world *world, const dpm_guard *guard, int outcome, int planned)
{
    int actions = outcome >> DPM_STEP_FLAGS_SHIFT | planned;
    if (!outcome && !planned)
        return 0;
    if (outcome & DPM_STEP_DUE && actions & DPM_HAND_OVER) { /* the change comes first */
        dpm_raise_flags(world, DPM_HAND_OVER);
        actions &= ~DPM_HAND_OVER;
    }
    world->saves.is_owed |= (actions & DPM_SAVE) != 0;
    if (outcome & DPM_STEP_DUE || actions & DPM_HAND_OVER) /* which the next world makes up for */
        return (actions & ~(DPM_SAVE | DPM_SNAPSHOT)) | DPM_ENTER_AGAIN;
    actions |= world->saves.is_owed ? DPM_SAVE : 0;
    if (world->rank == 0)
        watch_clocks(world, guard, actions);
    return actions | DPM_HAVE_MET;
}
