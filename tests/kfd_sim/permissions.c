// The GPUs that this process may not use.
//
// KFD_SIM_DENY=129,130    these render nodes give EACCES, as for a user outside their group
// KFD_SIM_CGROUP=129,130  a device cgroup allows only these render nodes
//
// A booted machine has real render nodes of the same numbers, and there the kernel decides.
#include "kfd_sim.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The list is numbers with commas between them.
static bool is_listed(const char *list, int number) {
    for (;;) {
        char *end;
        if (strtol(list, &end, 10) == number) {
            return true;
        }
        if (*end != ',') {
            return false;
        }
        list = end + 1;
    }
}

// The errno with which the kernel refuses its real render node, or 0.
static int kernels_error(int minor) {
    char path[MAX_LINE];
    snprintf(path, sizeof path, "/dev/dri/renderD%d", minor);
    int fd = NEXT(open)(path, O_RDWR | O_CLOEXEC);
    return fd < 0 ? errno : close(fd);
}

static bool is_outside_cgroup(int minor) {
    if (is_booted()) {
        return kernels_error(minor) == EPERM;
    }
    const char *allowed = getenv("KFD_SIM_CGROUP");
    return allowed && !is_listed(allowed, minor);
}

// The errno with which opening this path is refused, or 0.
int open_error(const char *path) {
    int minor = render_minor_of(path);
    if (!minor) {
        return 0;
    }
    if (is_booted()) {
        return kernels_error(minor);
    }
    const char *denied = getenv("KFD_SIM_DENY");
    if (denied && is_listed(denied, minor)) {
        return EACCES;
    }
    return is_outside_cgroup(minor) ? EPERM : 0;
}

bool is_node_denied(int node) {
    int minor = node_number(node, "properties", "drm_render_minor");
    return minor && is_outside_cgroup(minor);
}

// Three files of a node that the cgroup denies can be opened, but reading them gives EPERM.
bool is_unreadable(const char *path) {
    const char *tail = path ? strstr(path, "/topology/nodes/") : NULL;
    char file[32];
    int node;
    if (!tail || sscanf(tail, "/topology/nodes/%d/%31s", &node, file) != 2) {
        return false;
    }
    bool is_guarded =
        !strcmp(file, "properties") || !strcmp(file, "gpu_id") || !strcmp(file, "name");
    return is_guarded && is_node_denied(node);
}
