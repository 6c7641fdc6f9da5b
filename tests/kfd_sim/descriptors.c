// The C library's calls that take a descriptor. KFD_SIM_TRACE=1 logs each of our ioctls.
#include "kfd_sim.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct descriptor descriptors[4096];

static bool is_in_table(int fd) {
    return fd >= 0 && fd < (int)COUNT(descriptors);
}

struct descriptor descriptor_of(int fd) {
    return is_in_table(fd) ? descriptors[fd] : (struct descriptor){.kind = ORDINARY};
}

// Fails if the descriptor is one of ours and the table has no room for it.
bool remember_descriptor(int fd, struct descriptor descriptor) {
    if (!is_in_table(fd)) {
        return descriptor.kind == ORDINARY;
    }
    descriptors[fd] = descriptor;
    return true;
}

static bool is_device(int fd) {
    return descriptor_of(fd).kind == KFD || descriptor_of(fd).kind == RENDER_NODE;
}

int close(int fd) {
    remember_descriptor(fd, (struct descriptor){.kind = ORDINARY});
    return NEXT(close)(fd);
}

ssize_t read(int fd, void *buffer, size_t size) {
    if (descriptor_of(fd).kind == UNREADABLE) {
        errno = EPERM;
        return -1;
    }
    return NEXT(read)(fd, buffer, size);
}

// VRAM, doorbells and registers are all plain anonymous memory, which our GPU must be able to use.
void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    if (!(flags & MAP_ANONYMOUS) && is_device(fd)) {
        flags = (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        protection = PROT_READ | PROT_WRITE;
        fd = -1;
        offset = 0;
    }
    // An allocator may call this from within dlsym, so it cannot use NEXT.
    return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

__typeof__(mmap64) mmap64 __attribute__((alias("mmap")));

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *arguments = va_arg(rest, void *);
    va_end(rest);
    if (!is_device(fd)) {
        return NEXT(ioctl)(fd, request, arguments);
    }
    // A render node has no ioctls, as libdrm.c answers in place of the library that makes them.
    bool is_kfd = descriptor_of(fd).kind == KFD;
    int error = is_kfd ? kfd_ioctl(_IOC_NR(request), arguments) : EINVAL;
    if (getenv("KFD_SIM_TRACE")) {
        fprintf(stderr, "kfd_sim: %s ioctl 0x%02lx gives %d\n", is_kfd ? "kfd" : "drm",
                _IOC_NR(request), error);
    }
    if (error) {
        errno = error;
        return -1;
    }
    return 0;
}
