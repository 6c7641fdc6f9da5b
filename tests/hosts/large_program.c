// A program of 200 MB, to be linked with a loader's source. Among its strings are some that loaders
// have. It prints how many GPUs its first platform has, and then its own /proc/self/status.

#include "opencl.h"
#include <stdio.h>

// Right beside the loader's strings, and both before and after the bulk.
#define STRAYS                                                                                     \
    ".asciz \"/etc/OpenCL/vendors/nvidia.icd\", \"/opt/other/OpenCL/vendors\"\n"                   \
    ".asciz \"OCL_ICD_PLATFORM_SORT\", \"OPENCL_LAYERS\"\n"
__asm__(".pushsection .rodata\n" STRAYS ".zero 200000000\n" STRAYS ".popsection");

int main(void) {
    void *platform = NULL;
    uint32_t count = 0;
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, GPU, 0, NULL, &count);
    printf("%u\n", count);
    FILE *status = fopen("/proc/self/status", "r");
    if (!status)
        return 1;
    for (int byte; (byte = getc(status)) != EOF;)
        putchar(byte);
    return fclose(status);
}
