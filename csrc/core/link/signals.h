/* The handler of the signals that concern a job: SIGINT, SIGTERM, SIGUSR1 and SIGURG. A *warning*
 * is a signal by which a scheduler asks a job to save. All of this belongs to the process. */
#ifndef DPM_SIGNALS_H
#define DPM_SIGNALS_H

#include <stdbool.h>

/* Whether neither the program nor a library of its has given that signal a meaning. */
bool dpm_is_signal_free(int number);

/* Install the handler. With `is_chained`, it goes on to call the present one, which is a binding's.
 * That must then see to a call of dpm_heed_signal from the program's own thread. */
void dpm_catch_signal(int number, bool is_chained);
void dpm_release_signal(int number);

/* The program's thread has come to that signal. Returns whether dpm has dealt with it. */
bool dpm_heed_signal(int number);

/* SIGUSR1 counts as a warning even while nothing listens, and is kept for a job that can save. A
 * scheduler sends SIGTERM to every process, and `dpm run` passes its own on. The second must not
 * kill a process that has saved, so after that warning SIGTERM is ignored when it is released. */
bool dpm_is_warned_by(int number);
void dpm_forget_warnings(void);

/* ---- For the watchdog ---- */

typedef struct {
    bool (*hear)(void *subject,
                 int number); /* in the handler; returns whether it has dealt with it */
    void *subject;
} dpm_listener;

/* There is one at most. With NULL, this returns once no handler uses the last. */
void dpm_set_listener(const dpm_listener *listener);
void dpm_note_warning(int number);

/* For how long that signal has waited for dpm_heed_signal, or 0. A step heeds those that are not
 * chained. */
double dpm_unheeded_seconds(int number);
void dpm_heed_unchained_signals(void);

/* End this process as that signal would without a handler. */
void dpm_die_of(int number);

#endif
