/* In the namespace of a user who is not root, no process may change its groups. Slurm's daemons insist on it. */
#include <sys/types.h>

int setgroups(size_t count, const gid_t *groups) { return 0; }
int initgroups(const char *user, gid_t group) { return 0; }
