// A fake MIOpen. Only its OpenCL back end asks for a device's name.

#include <stddef.h>
#include <stdint.h>

#ifdef USES_OPENCL
enum { NAME = 0x102B };

int clGetDeviceInfo(void *device, uint32_t query, size_t size, void *value, size_t *size_ret);

int get_device_name(void *device, size_t size, char *name) {
    return clGetDeviceInfo(device, NAME, size, name, NULL);
}
#endif
