// The GPUs' queues. One thread takes the packets of all, in order, and signals each as complete.
#include "kfd_sim.h"

#include <errno.h>
#include <stddef.h>
#include <unistd.h>

// The start of ROCR's amd_signal_t.
struct signal {
    int64_t kind; // cppcheck-suppress unusedStructMember
    int64_t value;
    uint64_t event_mailbox;
    uint32_t event_id;
};

// An AQL packet. Only a barrier has dependencies, and dispatches.c reads a dispatch's fields.
struct packet {
    uint8_t type;
    const struct signal *dependencies[5];
    uint64_t reserved; // cppcheck-suppress unusedStructMember
    struct signal *completion;
};

enum { EMPTY_PACKET = 1, DISPATCH_PACKET = 2, BARRIER_PACKET = 3 };

// The start of ROCR's amd_queue_t. The kernel is told only where its read index is.
struct runtime_queue {
    uint8_t before[128]; // cppcheck-suppress unusedStructMember
    uint64_t read_index;
    uint8_t between[56]; // cppcheck-suppress unusedStructMember
    struct signal *error;
};

// A queue with no ring is free.
struct queue {
    struct packet *ring;
    uint64_t length;
    struct runtime_queue *shared;
    const struct gpu *gpu;
    bool has_faulted;
};

static struct queue queues[16 * MAX_GPUS];

static void complete(struct signal *signal) {
    // The runtime may free the signal as soon as its value changes, so the event is read first.
    uint32_t event = signal->event_mailbox ? signal->event_id : 0;
    __atomic_fetch_sub(&signal->value, 1, __ATOMIC_RELEASE);
    if (event) {
        set_event(event, true);
    }
}

// As the GPU's trap handler does. The queue stops, and the runtime reports the fault.
static void fault(struct queue *queue, uint32_t code) {
    struct signal *error = queue->shared->error;
    __atomic_store_n(&error->value, code, __ATOMIC_RELEASE);
    set_event(error->event_id, true);
    queue->has_faulted = true;
}

static bool is_waiting(const struct packet *barrier) {
    for (unsigned i = 0; i < COUNT(barrier->dependencies); i++) {
        const struct signal *signal = barrier->dependencies[i];
        if (signal && __atomic_load_n(&signal->value, __ATOMIC_ACQUIRE)) {
            return true;
        }
    }
    return false;
}

static void drain(struct queue *queue) {
    for (;;) {
        struct packet *packet = &queue->ring[queue->shared->read_index % queue->length];
        uint8_t type = __atomic_load_n(&packet->type, __ATOMIC_ACQUIRE);
        if (type == EMPTY_PACKET || (type == BARRIER_PACKET && is_waiting(packet))) {
            return;
        }
        if (type == DISPATCH_PACKET) {
            uint32_t code = dispatch_kernel(queue->gpu, packet, queue->shared);
            if (code) {
                fault(queue, code);
                return;
            }
        }
        struct signal *completion = packet->completion;
        __atomic_store_n(&packet->type, EMPTY_PACKET, __ATOMIC_RELEASE);
        __atomic_fetch_add(&queue->shared->read_index, 1, __ATOMIC_RELEASE);
        if (completion) {
            complete(completion);
        }
    }
}

// A doorbell is plain memory here, so the thread has to poll.
static void *drain_for_ever(void *unused) {
    for (;;) {
        pthread_mutex_lock(&kfd_lock);
        for (unsigned id = 0; id < COUNT(queues); id++) {
            if (queues[id].ring && !queues[id].has_faulted) {
                drain(&queues[id]);
            }
        }
        pthread_mutex_unlock(&kfd_lock);
        usleep(200);
    }
    return unused;
}

int create_queue(struct kfd_ioctl_create_queue_args *arguments) {
    static bool has_thread;
    // With no DMA engine, the runtime copies through an AQL queue.
    if (arguments->queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL) {
        return ENOMEM;
    }
    int error = bind_to_gpu(arguments->gpu_id, ESRCH);
    if (error) {
        return error;
    }
    if (!has_thread) {
        prepare_dispatches();
        pthread_t thread;
        error = pthread_create(&thread, NULL, drain_for_ever, NULL);
        if (error) {
            return error;
        }
        pthread_detach(thread);
        has_thread = true;
    }
    for (unsigned id = 0; id < COUNT(queues); id++) {
        if (!queues[id].ring) {
            queues[id] = (struct queue){
                .ring = POINTER(arguments->ring_base_address),
                .length = arguments->ring_size / sizeof(struct packet),
                .shared = POINTER(arguments->read_pointer_address -
                                  offsetof(struct runtime_queue, read_index)),
                .gpu = find_gpu(arguments->gpu_id),
            };
            arguments->queue_id = id;
            // The runtime maps 1024 doorbells of 8 bytes for each GPU.
            arguments->doorbell_offset = id % 1024 * 8;
            return 0;
        }
    }
    return ENOSPC;
}

int destroy_queue(uint32_t id) {
    if (id >= COUNT(queues)) {
        return EINVAL;
    }
    queues[id].ring = NULL;
    return 0;
}
