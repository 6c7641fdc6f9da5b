/* Has systemd take a tmpfs at /sys/fs/cgroup for the cgroup file system, so
 * that it runs in a sandbox and never sees the machine's cgroups. It is
 * preloaded. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <string.h>
#include <sys/statfs.h>

static int is_in_cgroups(const char *path) {
    return strncmp(path, "/sys/fs/cgroup", strlen("/sys/fs/cgroup")) == 0;
}

int statfs64(const char *path, struct statfs64 *found) {
    int (*real)(const char *, struct statfs64 *) = dlsym(RTLD_NEXT, "statfs64");
    int status = real(path, found);
    if (status == 0 && is_in_cgroups(path)) {
        found->f_type = CGROUP2_SUPER_MAGIC;
    }
    return status;
}

/* The kernel gives each cgroup its files. Here they come with the first write,
 * and keep nothing. */
int openat64(int directory, const char *path, int flags, ...) {
    int (*real)(int, const char *, int, ...) = dlsym(RTLD_NEXT, "openat64");
    va_list rest;
    va_start(rest, flags);
    int has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (is_in_cgroups(path) && (flags & O_ACCMODE) != O_RDONLY) {
        return real(directory, "/dev/null", flags, mode);
    }
    return real(directory, path, flags, mode);
}

/* It would hand the directory to the kernel. systemd then spawns as on an
 * older one. */
int pidfd_spawn(void) {
    return ENOSYS;
}
