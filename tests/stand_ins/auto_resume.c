/* Gives srun HyperPod's --auto-resume option, and tells the tasks its value. It resumes nothing. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <slurm/spank.h>

SPANK_PLUGIN(auto_resume_stand_in, 1);

static char value[2];

static int remember(int id, const char *argument, int is_remote)
{
    if (strcmp(argument, "0") && strcmp(argument, "1"))
        return -1;
    strcpy(value, argument);
    return 0;
}

static struct spank_option option = {
    .name = "auto-resume", .arginfo = "0|1", .usage = "Retry the step after a fault.", .has_arg = 1, .cb = remember,
};

/* Like HyperPod's, the option exists for srun and not for sbatch. */
int slurm_spank_init(spank_t spank, int count, char **arguments)
{
    return spank_context() == S_CTX_ALLOCATOR ? 0 : spank_option_register(spank, &option);
}

int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
    return value[0] ? spank_setenv(spank, "STAND_IN_AUTO_RESUME", value, 1) : 0;
}
