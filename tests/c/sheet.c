/* sheet STEPS [ANYTHING...]: a program that names an array, rows, items and values, and checks them
 * all at every step. It prints each world's hosts, and ends early once the file `stop` exists.
 *
 * DO has words for what else it is to do, most of them wrong. SEED chooses its boxes. */
#include <dpm.h>

#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HEIGHT = 9, WIDTH = 7, BEADS = 11, WALL = -5, NODES = 13 };

static MPI_Comm comm, copy;
static MPI_Request requests[2];
static int received;
static int rank, size;
static int64_t step, start[2], count[2], bead_count;
static double *sheet;
static int64_t (*beads)[2]; /* each has its number, and the steps so far */
static int64_t node_count, owned, nodes[NODES], offsets[NODES + 1];
static int64_t lengths[NODES]; /* of each node's bonds, which hold its id plus the steps so far */
static int64_t bonds[3 * NODES];
static int turns;
static int64_t forgotten;

static bool does(const char *word)
{
    return getenv("DO") && strstr(getenv("DO"), word);
}

static void require(bool is_true, const char *what)
{
    if (is_true || does("trust"))
        return;
    fprintf(stderr, "WRONG %s on rank %d at step %" PRId64 "\n", what, rank, step);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

static double *cell(int64_t i, int64_t j)
{
    return &sheet[(i + 1) * (count[1] + 2) + j + 1];
}

static bool is_inside(int64_t i, int64_t j)
{
    return start[0] + i >= 0 && start[0] + i < HEIGHT && start[1] + j >= 0 && start[1] + j < WIDTH;
}

/* Cut the sheet again and again at random, which leaves some boxes empty. */
static void choose_box(void)
{
    unsigned seed = (unsigned)atoi(getenv("SEED") ? getenv("SEED") : "0") * 100 + (unsigned)size;
    start[0] = start[1] = 0, count[0] = HEIGHT, count[1] = WIDTH;
    for (int low = 0, high = size; high - low > 1;) {
        int axis = rand_r(&seed) % 2, middle = (low + high) / 2;
        int64_t cut = rand_r(&seed) % (count[axis] + 1);
        if (rank < middle)
            count[axis] = cut, high = middle;
        else
            start[axis] += cut, count[axis] -= cut, low = middle, seed += 7;
    }
    if (does("overlap") && rank == 1)
        start[0] = start[1] = 0, count[0] = HEIGHT, count[1] = WIDTH;
}

/* Each size has other owners, and every node that a member does not own is one of its ghosts. */
static void choose_nodes(void)
{
    node_count = 0;
    for (int is_ghost = 0; is_ghost < 2; is_ghost++) {
        owned = node_count;
        for (int i = 0; i < NODES; i++)
            if ((i * size / 3 % size != rank) == is_ghost)
                nodes[node_count++] = (int64_t)(i + (does("renumber") ? size : 0) - 4) * 9999999999;
    }
    owned = does("own-all") ? node_count : owned;
    for (int i = 0; i < NODES; i++)
        lengths[i] = -1;
}

static void keep_nodes(void)
{
    for (int i = 0; lengths[NODES - 1] < 0 && i < NODES; i++)
        lengths[i] = llabs(nodes[i]) % 4;
    dpm_keep_items("lengths", lengths, node_count, 1, MPI_INT64_T, nodes, owned, NULL);
    for (int i = 0; i < NODES; i++) {
        offsets[i + 1] = offsets[i] + (does("lengths") && size > 2 ? 1 : lengths[i]);
        for (int64_t j = offsets[i]; !turns && j < offsets[i + 1]; j++)
            bonds[j] = nodes[i];
    }
    dpm_keep_items("bonds", bonds, node_count, 1, MPI_INT64_T, nodes, owned, offsets);
}

static void set_up(void)
{
    MPI_Comm_rank(does("world-rank") ? MPI_COMM_WORLD : comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Comm_dup(comm, &copy);
    choose_box();
    choose_nodes();
    sheet = calloc((size_t)((count[0] + 2) * (count[1] + 2)), sizeof *sheet);
    for (int64_t i = -1; i <= count[0]; i++)
        for (int64_t j = -1; j <= count[1]; j++)
            *cell(i, j) = is_inside(i, j) ? (double)((start[0] + i) * WIDTH + start[1] + j) : WALL;
    bead_count = rank == 0 ? BEADS : 0;
    beads = calloc(BEADS, sizeof *beads);
    for (int i = 0; i < bead_count; i++)
        beads[i][0] = i;
    turns = 0;
    forgotten = 0;
    for (int i = 0; rank == 0 && i < size; i++) {
        dpm_member member;
        dpm_job_member(dpm_running_job(), i, &member);
        printf("%s%c", member.host, i + 1 < size ? ' ' : '\n');
    }
    fflush(stdout);
}

static void keep(void)
{
    bool is_later = step >= 4;
    int own = does("later") && step < 70 ? 0 : rank;
    if (!(does("leave-out") && is_later) && !does("no-turns"))
        dpm_keep("turns", &turns, 1, MPI_INT);
    if (does("twice") || (does("add-name") && is_later))
        dpm_keep(does("twice") ? "turns" : "more", &turns, 1, MPI_INT);
    if (does("differ"))
        dpm_keep("own", memcpy(&forgotten, &own, sizeof own), 1, MPI_INT);
    if (does("gaps"))
        dpm_keep("pair", beads, 1, MPI_DOUBLE_INT);
    int64_t shape[] = {HEIGHT, WIDTH + (does("reshape") && is_later)};
    dpm_keep_array("sheet", sheet, does("floats") ? MPI_FLOAT : MPI_DOUBLE, 2, shape, start, count,
                   (int64_t[]){1, 1});
    if (!does("no-count"))
        bead_count = dpm_count_rows("beads", bead_count);
    dpm_keep_rows("beads", beads, bead_count, 2, MPI_INT64_T);
    keep_nodes();
}

/* The walls are ghosts, which change with the steps too. */
static void advance(void)
{
    int64_t before = 0;
    require(turns == step, "turns");
    for (int64_t i = -1; count[0] && count[1] && i <= count[0]; i++) {
        for (int64_t j = -1; j <= count[1]; j++) {
            double first = is_inside(i, j) ? (double)((start[0] + i) * WIDTH + start[1] + j) : WALL;
            require(*cell(i, j) == first + (double)step, "sheet");
            *cell(i, j) +=
                1 + (does("use-forgotten") ? (double)forgotten : does("use-rank") * rank);
        }
    }
    int error = MPI_Exscan(&bead_count, &before, 1, MPI_INT64_T, MPI_SUM,
                           does("world-scan") || (does("world-late") && step >= 20) ? MPI_COMM_WORLD
                                                                                    : comm);
    for (int64_t i = 0; i < bead_count; i++)
        require(beads[i][1]++ == step && (error || beads[i][0] == (rank ? before : 0) + i),
                "beads");
    for (int i = 0; i < NODES; i++)
        for (int64_t j = offsets[i]; j < offsets[i + 1]; j++)
            require(bonds[j]++ == nodes[i] + step, "bonds");
    turns++;
    forgotten += !does("differ");
}

static void meet_fate(void)
{
    if (does("warn") && step == 75)
        raise(SIGUSR1);
    if (does("slow") || does("warn"))
        usleep(2000);
    if (does("long-step") && step == 2 && fclose(fopen("waiting", "w")) == 0)
        for (int i = 0; i < 15; i++)
            usleep(100000);
    if (does("die") && step == 25 && rank == (does("owner") ? 0 : 1) && fopen("died", "wx"))
        raise(SIGKILL);
    if (does("exit") && step == 5 && rank == 1)
        exit(7);
    if (does("stray") && rank == 0)
        MPI_Send(&turns, 1, MPI_INT, 1, 9, comm);
    if (does("wander") && rank == 0)
        MPI_Send(&turns, 1, MPI_INT, 1, 8, copy);
    if (does("request")) {
        MPI_Iallreduce(MPI_IN_PLACE, &(int){0}, 0, MPI_INT, MPI_SUM, copy, &requests[1]);
        MPI_Irecv(&received, 1, MPI_INT, rank, 0, copy, &requests[0]);
        if (!does("pending"))
            MPI_Send(&turns, 1, MPI_INT, rank, 0, copy);
        MPI_Waitall(does("pending") ? 1 : 2, requests + does("pending"), MPI_STATUSES_IGNORE);
    }
    if (does("grow") && step == 5)
        dpm_job_resize(dpm_running_job(), 3, 1);
}

static void report(void)
{
    int64_t total = 0;
    MPI_Reduce(&bead_count, &total, 1, MPI_INT64_T, MPI_SUM, 0, comm);
    if (rank == 0)
        printf("%d turns and %" PRId64 " beads on %d\n", turns, total, size);
    if (rank == 0 && does("print-forgotten"))
        printf("counted %" PRId64 "\n", forgotten);
}

int main(int argc, char **argv)
{
    dpm_start(&argc, &argv);
    if (does("early"))
        dpm_keep("turns", &turns, 1, MPI_INT);
    while (dpm_enter(&comm)) {
        set_up();
        FILE *log = does("log") ? fopen("log.txt", does("append") ? "a" : "w") : NULL;
        if (does("header") && rank == 0)
            fclose(fopen("lines.txt", "w"));
        for (int stops = 0; !stops;) {
            keep();
            if (!dpm_step(&step, atol(argv[1])))
                break;
            advance();
            meet_fate();
            FILE *lines =
                (does("header") || does("lines")) && rank == 0 ? fopen("lines.txt", "a") : NULL;
            if (lines && fprintf(lines, "%d\n", turns))
                fclose(lines);
            stops = rank == 0 && access("stop", F_OK) == 0;
            MPI_Allreduce(MPI_IN_PLACE, &stops, 1, MPI_INT, MPI_MAX, comm);
        }
        if (does("second-loop"))
            dpm_step(&step, 5);
        if (dpm_done())
            report();
        if (log)
            fclose(log);
        free(sheet), free(beads);
        MPI_Comm_free(&copy);
        if (does("free-comm"))
            MPI_Comm_free(&comm);
        if (does("enter-once"))
            break;
    }
    if (does("finalize"))
        return MPI_Finalize();
    int status = dpm_finish();
    return does("drop-status") ? 0 : status;
}
