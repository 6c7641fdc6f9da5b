// A Vulkan driver that passes lavapipe off as one of AMD's GPUs, so that programs can really use
// it. Each copy of this library is one GPU, and is named for its device id and bus, as
// `744c@03.so`.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <vulkan/vk_icd.h>

static unsigned device_id, bus;
static void *lavapipe;
static PFN_vkGetPhysicalDeviceProperties real_properties;
static PFN_vkGetPhysicalDeviceProperties2 real_properties_2;
static PFN_vkEnumerateDeviceExtensionProperties real_extensions;

static void disguise(VkPhysicalDeviceProperties *properties) {
    properties->vendorID = 0x1002;
    properties->deviceID = device_id;
    properties->deviceType = device_id == 0x164e ? VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
                                                 : VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    sprintf(properties->deviceName, "%02x", bus);
}

static void get_properties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *properties) {
    real_properties(gpu, properties);
    disguise(properties);
}

static void get_properties_2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *properties) {
    real_properties_2(gpu, properties);
    disguise(&properties->properties);
    for (VkBaseOutStructure *part = properties->pNext; part; part = part->pNext) {
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT) {
            VkPhysicalDevicePCIBusInfoPropertiesEXT *address = (void *)part;
            address->pciDomain = address->pciDevice = address->pciFunction = 0;
            address->pciBus = bus;
        } else if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES) {
            memset(((VkPhysicalDeviceIDProperties *)part)->deviceUUID, bus, VK_UUID_SIZE);
        }
    }
}

static VkResult list_extensions(VkPhysicalDevice gpu, const char *layer, uint32_t *count,
                                VkExtensionProperties *list) {
    uint32_t room = *count;
    VkResult result = real_extensions(gpu, layer, count, list);
    if (list && *count == room)
        return VK_INCOMPLETE;
    if (list)
        list[*count] = (VkExtensionProperties){VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 2};
    ++*count;
    return result;
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    Dl_info own;
    lavapipe = dlopen("libvulkan_lvp.so", RTLD_NOW);
    if (!lavapipe || !dladdr(&bus, &own) ||
        sscanf(basename(own.dli_fname), "%x@%x", &device_id, &bus) != 2)
        return VK_ERROR_INCOMPATIBLE_DRIVER;
    *version = 5;
    PFN_vk_icdNegotiateLoaderICDInterfaceVersion negotiate = dlsym(lavapipe, __func__);
    return negotiate(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    static const struct {
        const char *name;
        void *function, *real;
    } REPLACED[] = {
        {"vkGetPhysicalDeviceProperties", get_properties, &real_properties},
        {"vkGetPhysicalDeviceProperties2", get_properties_2, &real_properties_2},
        {"vkGetPhysicalDeviceProperties2KHR", get_properties_2, &real_properties_2},
        {"vkEnumerateDeviceExtensionProperties", list_extensions, &real_extensions},
    };
    PFN_vkGetInstanceProcAddr get = dlsym(lavapipe, __func__);
    PFN_vkVoidFunction found = get(instance, name);
    for (size_t nth = 0; found && nth < sizeof REPLACED / sizeof *REPLACED; nth++) {
        if (!strcmp(name, REPLACED[nth].name)) {
            memcpy(REPLACED[nth].real, &found, sizeof found);
            return REPLACED[nth].function;
        }
    }
    return found;
}
