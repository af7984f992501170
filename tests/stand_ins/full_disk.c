/* Preloaded, it makes the folder $STAND_IN_DISK full while the file $STAND_IN_DISK_IS_FULL exists. Mounting a small
 * disk would need root. As under a quota, no file, folder or link can be made, and no file can grow. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_full(void) {
  int before = errno;
  const char *flag = getenv("STAND_IN_DISK_IS_FULL");
  int found = flag && access(flag, F_OK) == 0;
  errno = before;
  return found;
}

static int is_on_the_disk(const char *path) {
  const char *disk = getenv("STAND_IN_DISK");
  return disk && strncmp(path, disk, strlen(disk)) == 0;
}

static int cannot_make(const char *path) {
  struct stat info;
  if (!is_on_the_disk(path) || !is_full() || lstat(path, &info) == 0) return 0;
  errno = ENOSPC;
  return 1;
}

ssize_t write(int file, const void *data, size_t size) {
  char link[64], path[PATH_MAX] = "";
  struct stat info;
  if (is_full() && fstat(file, &info) == 0 && S_ISREG(info.st_mode)) {
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    off_t at = fcntl(file, F_GETFL) & O_APPEND ? info.st_size : lseek(file, 0, SEEK_CUR);
    if (readlink(link, path, sizeof path - 1) > 0 && is_on_the_disk(path) && at + (off_t)size > info.st_size) {
      errno = ENOSPC;
      return -1;
    }
  }
  return REAL(write)(file, data, size);
}

#define OPEN(name)                                                                   \
  int name(const char *path, int flags, ...) {                                       \
    va_list rest;                                                                    \
    va_start(rest, flags);                                                           \
    mode_t mode = va_arg(rest, mode_t);                                              \
    va_end(rest);                                                                    \
    return flags & O_CREAT && cannot_make(path) ? -1 : REAL(name)(path, flags, mode); \
  }
OPEN(open)
OPEN(open64)

int mkdir(const char *path, mode_t mode) { return cannot_make(path) ? -1 : REAL(mkdir)(path, mode); }
int symlink(const char *text, const char *path) { return cannot_make(path) ? -1 : REAL(symlink)(text, path); }
