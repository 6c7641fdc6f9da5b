// The ioctls of /dev/kfd that a ROCm process needs. The errors are those of Linux's kfd_chardev.c.
#include "kfd_sim.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <time.h>

enum { GFX9 = 90000, GFX10 = 100000 };

pthread_mutex_t kfd_lock = PTHREAD_MUTEX_INITIALIZER;
static struct gpu gpus[MAX_GPUS];
static unsigned gpu_count;

static void load_gpus(void) {
    for (int node = 0; node_exists(node) && gpu_count < MAX_GPUS; node++) {
        struct gpu gpu = {
            .id = node_number(node, "gpu_id", NULL),
            .gfx_target_version = node_number(node, "properties", "gfx_target_version"),
            .bus = node_number(node, "properties", "location_id") >> 8,
            .memory = node_number(node, "mem_banks/0/properties", "size_in_bytes"),
        };
        if (gpu.id && !is_node_denied(node)) {
            gpus[gpu_count++] = gpu;
        }
    }
}

struct gpu *find_gpu(uint32_t id) {
    for (unsigned i = 0; i < gpu_count; i++) {
        if (gpus[i].id == id) {
            return &gpus[i];
        }
    }
    return NULL;
}

// Checks that the process can use a GPU, as kfd_bind_process_to_device does. A process has every
// GPU that its device cgroup allows, but can use only those whose render nodes it has opened.
int bind_to_gpu(uint32_t id, int error_without_vm) {
    const struct gpu *gpu = find_gpu(id);
    if (!gpu) {
        return EINVAL;
    }
    return gpu->has_vm ? 0 : error_without_vm;
}

static int acquire_vm(const struct kfd_ioctl_acquire_vm_args *arguments) {
    struct gpu *gpu = find_gpu(arguments->gpu_id);
    if (!gpu || descriptor_of(arguments->drm_fd).kind != RENDER_NODE) {
        return EINVAL;
    }
    gpu->has_vm = true;
    return 0;
}

// Later versions would need a debugger's runtime and the ages of events.
static int get_version(struct kfd_ioctl_get_version_args *arguments) {
    arguments->major_version = 1;
    arguments->minor_version = 11;
    return 0;
}

static int get_apertures(struct kfd_ioctl_get_process_apertures_new_args *arguments) {
    struct kfd_process_device_apertures *apertures =
        POINTER(arguments->kfd_process_device_apertures_ptr);
    for (unsigned i = 0; i < gpu_count && i < arguments->num_of_nodes; i++) {
        apertures[i] = (struct kfd_process_device_apertures){
            .lds_base = 1ull << 48,
            .lds_limit = 1ull << 48 | UINT32_MAX,
            .scratch_base = 2ull << 48,
            .scratch_limit = 2ull << 48 | UINT32_MAX,
            .gpuvm_base = 1 << 16,
            .gpuvm_limit = (1ull << 47) - 1,
            .gpu_id = gpus[i].id,
        };
    }
    if (!arguments->num_of_nodes || arguments->num_of_nodes > gpu_count) {
        arguments->num_of_nodes = gpu_count;
    }
    return 0;
}

static int get_clock_counters(struct kfd_ioctl_get_clock_counters_args *arguments) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    uint64_t nanoseconds = now.tv_sec * 1000000000ull + now.tv_nsec;
    arguments->cpu_clock_counter = nanoseconds;
    arguments->system_clock_counter = nanoseconds;
    arguments->system_clock_freq = 1000000000;
    arguments->gpu_clock_counter = nanoseconds / 10;
    return 0;
}

// A negative value only asks for the mode. One RDNA card rules xnack out for the whole process.
static int set_xnack_mode(struct kfd_ioctl_set_xnack_mode_args *arguments) {
    static int mode;
    for (unsigned i = 0; i < gpu_count; i++) {
        if (arguments->xnack_enabled > 0 && gpus[i].gfx_target_version >= GFX10) {
            return EPERM;
        }
    }
    if (arguments->xnack_enabled >= 0) {
        mode = arguments->xnack_enabled;
    }
    arguments->xnack_enabled = mode;
    return 0;
}

static int get_available_memory(struct kfd_ioctl_get_available_memory_args *arguments) {
    const struct gpu *gpu = find_gpu(arguments->gpu_id);
    if (!gpu) {
        return EINVAL;
    }
    arguments->available = gpu->memory;
    return 0;
}

// The runtime has reserved the addresses, and maps only what the processor is to reach. Our GPU
// reaches all of its memory through the processor.
static int allocate_memory(struct kfd_ioctl_alloc_memory_of_gpu_args *arguments) {
    static uint32_t allocations;
    int error = bind_to_gpu(arguments->gpu_id, ENODEV);
    if (error) {
        return error;
    }
    if (arguments->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM) {
        mprotect(POINTER(arguments->va_addr), arguments->size, PROT_READ | PROT_WRITE);
    }
    arguments->handle = (uint64_t)arguments->gpu_id << 32 | ++allocations;
    arguments->mmap_offset = (uint64_t)allocations << 32;
    return 0;
}

// The upper half of a handle is the id of the GPU that the memory was allocated on.
static int check_handle(uint64_t handle) {
    return find_gpu(handle >> 32) ? 0 : EINVAL;
}

// Unmapping has the same arguments.
static int map_memory(struct kfd_ioctl_map_memory_to_gpu_args *arguments) {
    const uint32_t *ids = POINTER(arguments->device_ids_array_ptr);
    if (!arguments->n_devices || check_handle(arguments->handle)) {
        return EINVAL;
    }
    for (; arguments->n_success < arguments->n_devices; arguments->n_success++) {
        int error = bind_to_gpu(ids[arguments->n_success], ENODEV);
        if (error) {
            return error;
        }
    }
    return 0;
}

// Refuses access for a GPU that the process lacks, as svm_range_check_attr does. Linux may use a
// missing VM here unchecked, so that is refused too.
static int check_svm_attributes(const struct kfd_ioctl_svm_args *arguments) {
    for (unsigned i = 0; arguments->op == KFD_IOCTL_SVM_OP_SET_ATTR && i < arguments->nattr; i++) {
        const struct kfd_ioctl_svm_attribute *attribute = &arguments->attrs[i];
        bool grants_access = attribute->type == KFD_IOCTL_SVM_ATTR_ACCESS ||
                             attribute->type == KFD_IOCTL_SVM_ATTR_ACCESS_IN_PLACE;
        if (grants_access && bind_to_gpu(attribute->value, EINVAL)) {
            return EINVAL;
        }
    }
    return 0;
}

// The image library refuses a layout that contradicts itself. These are consistent, but no real
// card's. Only chips before gfx9 have tables.
static int get_tile_config(struct kfd_ioctl_get_tile_config_args *arguments) {
    enum { TILE_MODES = 32, MACRO_TILE_MODES = 16, LINEAR_MODE_INDEX = 8 };
    enum { LINEAR = 1 << 2, THIN_1D = 2 << 2, EIGHT_PIPES = 12 << 6, SIXTEEN_BANKS = 3 << 6 };
    const struct gpu *gpu = find_gpu(arguments->gpu_id);
    if (!gpu) {
        return EINVAL;
    }
    if (gpu->gfx_target_version >= GFX9) {
        arguments->gb_addr_config = 0x444;
        arguments->num_tile_configs = 0;
        arguments->num_macro_tile_configs = 0;
        return 0;
    }
    arguments->gb_addr_config = 0x22011003;
    arguments->num_banks = 2;
    arguments->num_ranks = 0;
    arguments->num_tile_configs = MIN(arguments->num_tile_configs, TILE_MODES);
    arguments->num_macro_tile_configs = MIN(arguments->num_macro_tile_configs, MACRO_TILE_MODES);
    uint32_t *modes = POINTER(arguments->tile_config_ptr);
    for (unsigned i = 0; modes && i < arguments->num_tile_configs; i++) {
        modes[i] = (i == LINEAR_MODE_INDEX ? LINEAR : THIN_1D) | EIGHT_PIPES;
    }
    uint32_t *macro_modes = POINTER(arguments->macro_tile_config_ptr);
    for (unsigned i = 0; macro_modes && i < arguments->num_macro_tile_configs; i++) {
        macro_modes[i] = SIXTEEN_BANKS;
    }
    return 0;
}

// A request also encodes the size of its arguments, which grows between kernels. So only its
// number is matched.
#define NUMBER(name) _IOC_NR(AMDKFD_IOC_##name)
#define ARGUMENTS(name) ((struct kfd_ioctl_##name##_args *)arguments)

static int dispatch(unsigned number, void *arguments) {
    switch (number) {
    case NUMBER(GET_VERSION):
        return get_version(arguments);
    case NUMBER(GET_PROCESS_APERTURES_NEW):
        return get_apertures(arguments);
    case NUMBER(GET_CLOCK_COUNTERS):
        return get_clock_counters(arguments);
    case NUMBER(SET_XNACK_MODE):
        return set_xnack_mode(arguments);
    case NUMBER(GET_TILE_CONFIG):
        return get_tile_config(arguments);
    case NUMBER(AVAILABLE_MEMORY):
        return get_available_memory(arguments);
    case NUMBER(ALLOC_MEMORY_OF_GPU):
        return allocate_memory(arguments);
    case NUMBER(MAP_MEMORY_TO_GPU):
    case NUMBER(UNMAP_MEMORY_FROM_GPU):
        return map_memory(arguments);
    case NUMBER(CREATE_EVENT):
        return create_event(arguments);
    case NUMBER(DESTROY_EVENT):
        return destroy_event(ARGUMENTS(destroy_event)->event_id);
    case NUMBER(SET_EVENT):
        return set_event(ARGUMENTS(set_event)->event_id, true);
    case NUMBER(RESET_EVENT):
        return set_event(ARGUMENTS(reset_event)->event_id, false);
    case NUMBER(WAIT_EVENTS):
        return wait_events(arguments);
    case NUMBER(CREATE_QUEUE):
        return create_queue(arguments);
    case NUMBER(DESTROY_QUEUE):
        return destroy_queue(ARGUMENTS(destroy_queue)->queue_id);
    case NUMBER(ACQUIRE_VM):
        return acquire_vm(arguments);
    // The rest change only what a real GPU would do, so they are just checked.
    case NUMBER(SET_MEMORY_POLICY):
        return bind_to_gpu(ARGUMENTS(set_memory_policy)->gpu_id, ESRCH);
    case NUMBER(SET_TRAP_HANDLER):
        return bind_to_gpu(ARGUMENTS(set_trap_handler)->gpu_id, ESRCH);
    case NUMBER(SET_SCRATCH_BACKING_VA):
        return bind_to_gpu(ARGUMENTS(set_scratch_backing_va)->gpu_id, ENODEV);
    case NUMBER(FREE_MEMORY_OF_GPU):
        return check_handle(ARGUMENTS(free_memory_of_gpu)->handle);
    case NUMBER(SVM):
        return check_svm_attributes(arguments);
    // These name a queue, and no GPU.
    case NUMBER(SET_CU_MASK):
    case NUMBER(UPDATE_QUEUE):
        return 0;
    default:
        return EINVAL;
    }
}

int kfd_ioctl(unsigned number, void *arguments) {
    static pthread_once_t loaded = PTHREAD_ONCE_INIT;
    pthread_once(&loaded, load_gpus);
    pthread_mutex_lock(&kfd_lock);
    int error = dispatch(number, arguments);
    pthread_mutex_unlock(&kfd_lock);
    return error;
}
