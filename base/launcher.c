#include "base/launcher.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"

// Slurm is last, because it often starts one of the others.
static const struct {
    const char *rank, *size, *local_rank;
} launchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
};

// -1 if it isn't set to a count.
static int read_count(const char *variable) {
    const char *text = getenv(variable);
    char *end;
    const long count = text ? strtol(text, &end, 10) : -1;
    return count >= 0 && count <= INT_MAX && end != text && !*end ? (int)count : -1;
}

int launcher_rank(void) {
    for (size_t i = 0; i < LENGTH(launchers); i++)
        if (read_count(launchers[i].rank) >= 0) return read_count(launchers[i].rank);
    return 0;
}

static const char *shown(const char *variable) {
    const char *text = getenv(variable);
    return text ? text : "not set";
}

Status launcher_place(JobPlace *place) {
    *place = (JobPlace){0, 1, -1};
    bool is_found = false;
    for (size_t i = 0; i < LENGTH(launchers); i++) {
        const char *rank = getenv(launchers[i].rank);
        if (!rank || !rank[0]) continue;
        // srun sets PMI_RANK too, and then only its own variable has the local rank.
        if (place->local_rank < 0 && (!is_found || read_count(launchers[i].rank) == place->rank))
            place->local_rank = read_count(launchers[i].local_rank);
        if (is_found) continue;
        is_found = true;
        place->rank = read_count(launchers[i].rank);
        place->size = read_count(launchers[i].size);
        if (place->rank < 0 || place->rank >= place->size)
            return FAILURE(STATUS_INVALID,
                           "%s is %s and %s is %s; set the first to this process's rank, from 0, "
                           "and the second to the number of ranks",
                           launchers[i].rank, rank, launchers[i].size, shown(launchers[i].size));
    }
    if (place->local_rank < 0) place->local_rank = place->rank;
    return STATUS_OK;
}

Status rank_expand(Pool *pool, const char *pattern, int rank, const char **path) {
    *path = NULL;
    if (!pattern) return STATUS_OK;
    Text text = {.pool = pool};
    for (const char *at = pattern; *at; at++) {
        if (at[0] == '%' && (at[1] == 'r' || at[1] == 'p'))
            text_format(&text, "%d", *++at == 'r' ? rank : (int)getpid());
        else
            text_write(&text, at[0] == '%' && at[1] == '%' ? ++at : at, 1);
    }
    return text_to_string(&text, path);
}
