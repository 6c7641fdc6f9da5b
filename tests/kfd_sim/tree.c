// The staged tree: which paths lead into it, and what its files say.
#include "kfd_sim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NODES "/sys/class/kfd/kfd/topology/nodes"

// A booted machine preloads us into every process, and no variable reaches them all. udev and X11
// need the true sysfs, so there we act only in a program that has a link /etc/kfd-sim/NAME to the
// tree.
static char boot_link[PATH_MAX];

__attribute__((constructor)) static void find_boot_link(void) {
    char program[MAX_LINE] = "";
    if (!getenv("KFD_SIM_ROOT") && NEXT(readlink)("/proc/self/exe", program, MAX_LINE - 1) > 0) {
        snprintf(boot_link, sizeof boot_link, "/etc/kfd-sim/%s", basename(program));
        if (NEXT(access)(boot_link, F_OK)) {
            boot_link[0] = '\0';
        }
    }
}

bool is_booted(void) {
    return boot_link[0];
}

const char *tree_root(void) {
    const char *root = is_booted() ? boot_link : getenv("KFD_SIM_ROOT");
    return root && *root ? root : NULL;
}

// Gives the path's place in the tree, or the path itself if it is none of the driver's.
const char *tree_path(const char *path, char buffer[PATH_MAX]) {
    static const char *const prefixes[] = {
        "/sys/class/kfd",   "/sys/devices/virtual/kfd",
        "/sys/class/drm",   "/sys/bus/pci",
        "/sys/devices/pci", "/dev/kfd",
        "/dev/dri",         "/dev/accel",
    };
    for (size_t i = 0; path && i < COUNT(prefixes); i++) {
        if (!strncmp(path, prefixes[i], strlen(prefixes[i])) && tree_root()) {
            snprintf(buffer, PATH_MAX, "%s%s", tree_root(), path);
            return buffer;
        }
    }
    return path;
}

// Gives 0 for a path that is no render node.
int render_minor_of(const char *path) {
    int minor = 0;
    if (tree_root() && path) {
        sscanf(path, "/dev/dri/renderD%d", &minor);
    }
    return minor;
}

// Copies the value of a file's line "key value", or with no key its first line. What is absent is
// empty. The simulated permissions do not apply, as this is the kernel's own knowledge.
static void read_value(const char *path, const char *key, char value[MAX_LINE]) {
    char buffer[PATH_MAX];
    char line[MAX_LINE];
    value[0] = '\0';
    FILE *file = NEXT(fopen)(tree_path(path, buffer), "re");
    if (!file) {
        return;
    }
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        if (!key) {
            strcpy(value, line);
            break;
        }
        if (!strncmp(line, key, strlen(key)) && line[strlen(key)] == ' ') {
            strcpy(value, line + strlen(key) + 1);
            break;
        }
    }
    fclose(file);
}

static uint64_t read_number(const char *path, const char *key) {
    char value[MAX_LINE];
    read_value(path, key, value);
    return strtoull(value, NULL, 10);
}

bool node_exists(int node) {
    char path[MAX_LINE];
    snprintf(path, sizeof path, NODES "/%d", node);
    return access(path, F_OK) == 0;
}

uint64_t node_number(int node, const char *file, const char *key) {
    char path[MAX_LINE];
    snprintf(path, sizeof path, NODES "/%d/%s", node, file);
    return read_number(path, key);
}

// In the tree a render node is a text file, which holds what libdrm would ask the kernel.
void render_text(int minor, const char *key, char value[MAX_LINE]) {
    char path[MAX_LINE];
    snprintf(path, sizeof path, "/dev/dri/renderD%d", minor);
    read_value(path, key, value);
}

uint64_t render_number(int minor, const char *key) {
    char value[MAX_LINE];
    render_text(minor, key, value);
    return strtoull(value, NULL, 10);
}
