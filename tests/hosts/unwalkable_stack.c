// Exits with the number of GPUs. An unwinder that reaches this program's frame crashes, as it does
// in Wine's dispatcher of system calls.

#include "opencl.h"
#include <stddef.h>

int main(void) {
    void *platform = NULL;
    uint32_t count = 0;
    // The frame's address is to be read from address 0.
    __asm__ volatile(".cfi_escape 0x0f, 2, 0x30, 0x06");
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, GPU, 0, NULL, &count);
    return count;
}
