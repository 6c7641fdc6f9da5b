// A simulator of the amdgpu and KFD kernel drivers, preloaded into a program that uses AMD's real
// runtime. It serves the tree that KFD_SIM_ROOT names. Nothing here reaches a real device.
#pragma once

#include <dlfcn.h>
#include <limits.h>
#include <linux/kfd_ioctl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

// The C library's own version of a function that we replace.
#define NEXT(function)                                                                             \
    ({                                                                                             \
        static void *_Atomic address;                                                              \
        if (!address) {                                                                            \
            address = dlsym(RTLD_NEXT, #function);                                                 \
        }                                                                                          \
        (__typeof__(&function))address;                                                            \
    })

#define COUNT(array) (sizeof(array) / sizeof *(array))

// The kernel's structures hold pointers as 64-bit numbers.
#define POINTER(number) ((void *)(uintptr_t)(number))

enum { FIRST_RENDER_MINOR = 128, MAX_GPUS = 128, MAX_LINE = 256 };

struct gpu {
    uint32_t id;
    uint32_t gfx_target_version;
    unsigned bus;
    uint64_t memory;
    // The process has handed over the GPU's render node with ACQUIRE_VM.
    bool has_vm;
};

#pragma GCC visibility push(hidden)

// tree.c
bool is_booted(void);
const char *tree_root(void);
const char *tree_path(const char *path, char buffer[PATH_MAX]);
int render_minor_of(const char *path);
bool node_exists(int node);
uint64_t node_number(int node, const char *file, const char *key);
void render_text(int minor, const char *key, char value[MAX_LINE]);
uint64_t render_number(int minor, const char *key);

// permissions.c
int open_error(const char *path);
bool is_node_denied(int node);
bool is_unreadable(const char *path);

// descriptors.c
struct descriptor {
    enum { ORDINARY, UNREADABLE, KFD, RENDER_NODE } kind;
    int render_minor;
};
struct descriptor descriptor_of(int fd);
bool remember_descriptor(int fd, struct descriptor descriptor);

// kfd.c. The lock guards all of the driver's state. Each ioctl returns 0 or an errno.
extern pthread_mutex_t kfd_lock;
int kfd_ioctl(unsigned number, void *arguments);
struct gpu *find_gpu(uint32_t id);
int bind_to_gpu(uint32_t id, int error_without_vm);

// events.c
int create_event(struct kfd_ioctl_create_event_args *arguments);
int destroy_event(uint32_t id);
int set_event(uint32_t id, bool is_set);
int wait_events(struct kfd_ioctl_wait_events_args *arguments);

// queues.c
int create_queue(struct kfd_ioctl_create_queue_args *arguments);
int destroy_queue(uint32_t id);

// dispatches.c
void prepare_dispatches(void);
uint32_t dispatch_kernel(const struct gpu *gpu, const void *any_packet, const void *queue);

#pragma GCC visibility pop
