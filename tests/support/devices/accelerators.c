/* An OpenCL layer that makes PoCL's devices behave as boards and discrete GPUs. See accelerators.py. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl_layer.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { DEVICES = 8, PROCESSES = 128, OBJECTS = 16384 };
enum { CPU, GPU, BOARD };

/* A file that every process of one box maps. accelerators.py writes the models. */
static volatile struct shared {
    struct model { long kind, hangs, memory_bytes; double reprogram_s, bytes_per_s, slowdown; char name[80]; } models[DEVICES];
    struct use { long pid, bytes[DEVICES], programs[DEVICES]; } uses[PROCESSES];
} *shared;
static volatile struct use *own;

/* The buffers that the caller holds, and a board's programs and kernels. */
static struct object { void *handle; int device, references; long bytes; } objects[OBJECTS];
static int objects_end, log_fd;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cl_icd_dispatch layer;
static const cl_icd_dispatch *real;

#define MODEL(device) (shared->models[device])
#define REFUSE(code) do { if (error) *error = code; return NULL; } while (0)
#define ANSWER(pointer, length) \
    do { \
        if (value && size < (length)) return CL_INVALID_VALUE; \
        if (value) memcpy(value, (void *)(pointer), length); \
        if (size_out) *size_out = length; \
        return CL_SUCCESS; \
    } while (0)
#define NUMBER(type, number) do { type answer = number; ANSWER(&answer, sizeof answer); } while (0)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void pause_for(double seconds) {
    struct timespec left = {seconds, (seconds - (long)seconds) * 1e9};
    while (seconds > 0 && nanosleep(&left, &left)) {}
}

static void record(int device, const char *what, long bytes, double start) {
    char line[128];
    int length = snprintf(line, sizeof line, "%d %s %ld %.6f %.6f %d\n", device, what, bytes, start, now(), getpid());
    if (write(log_fd, line, length) != length) abort();
}

static int index_of(cl_device_id device) {
    cl_platform_id platform;
    cl_device_id all[DEVICES];
    cl_uint count = 0;
    real->clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    real->clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, DEVICES, all, &count);
    for (cl_uint i = 0; i < count; i++)
        if (all[i] == device) return i;
    abort();
}

static int of_context(cl_context context) {
    cl_device_id all[DEVICES];
    real->clGetContextInfo(context, CL_CONTEXT_DEVICES, sizeof all, all, NULL);
    return index_of(all[0]);
}

static int of_queue(cl_command_queue queue) {
    cl_device_id device;
    real->clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL);
    return index_of(device);
}

/* --- What is held, by this process and by the others --- */

static int lives(long pid) { return pid && !kill(pid, 0); }

static struct use in_all(void) {
    struct use sum = {0};
    for (volatile struct use *use = shared->uses; use < shared->uses + PROCESSES; use++)
        if (lives(use->pid))
            for (int i = 0; i < DEVICES; i++) sum.bytes[i] += use->bytes[i], sum.programs[i] += use->programs[i];
    return sum;
}

static struct object *find(void *handle) {
    for (int i = 0; i < objects_end; i++)
        if (objects[i].handle == handle) return &objects[i];
    return NULL;
}

/* With no bytes, it is a program or a kernel. */
static void *track(void *handle, int device, long bytes) {
    if (!handle) return NULL;
    pthread_mutex_lock(&lock);
    struct object *object = find(NULL);
    if (!object && objects_end == OBJECTS) abort();
    *(object ? object : &objects[objects_end++]) = (struct object){handle, device, 1, bytes};
    own->bytes[device] += bytes, own->programs[device] += !bytes;
    pthread_mutex_unlock(&lock);
    return handle;
}

/* The object's device, or -1 if it is not tracked. */
static int refer(void *handle, int change) {
    pthread_mutex_lock(&lock);
    struct object *object = handle ? find(handle) : NULL;
    int device = object ? object->device : -1;
    if (object && !(object->references += change)) {
        own->bytes[device] -= object->bytes, own->programs[device] -= !object->bytes;
        object->handle = NULL;
    }
    pthread_mutex_unlock(&lock);
    return device;
}

#define COUNTED(name, type) \
    static cl_int retain_##name(type handle) { return refer(handle, 1), real->clRetain##name(handle); } \
    static cl_int release_##name(type handle) { return refer(handle, -1), real->clRelease##name(handle); }
COUNTED(MemObject, cl_mem)
COUNTED(Program, cl_program)
COUNTED(Kernel, cl_kernel)

/* --- Descriptions --- */

static cl_int device_info(cl_device_id id, cl_device_info name, size_t size, void *value, size_t *size_out) {
    struct model model = MODEL(index_of(id));
    if (name == CL_DEVICE_NAME) ANSWER(model.name, strlen(model.name) + 1);
    if (model.kind != CPU) switch (name) {
        case CL_DEVICE_TYPE: NUMBER(cl_device_type, model.kind == GPU ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_ACCELERATOR);
        case CL_DEVICE_VENDOR_ID: NUMBER(cl_uint, 0); /* or it would have the maker of this machine's CPU */
        case CL_DEVICE_HOST_UNIFIED_MEMORY: NUMBER(cl_bool, CL_FALSE);
        case CL_DEVICE_COMPILER_AVAILABLE: NUMBER(cl_bool, model.kind == GPU);
        case CL_DEVICE_GLOBAL_MEM_SIZE:
        case CL_DEVICE_MAX_MEM_ALLOC_SIZE: NUMBER(cl_ulong, model.memory_bytes);
    }
    return real->clGetDeviceInfo(id, name, size, value, size_out);
}

static cl_int arg_info(cl_kernel kernel, cl_uint index, cl_kernel_arg_info name, size_t size, void *value, size_t *size_out) {
    if (refer(kernel, 0) >= 0) return CL_KERNEL_ARG_INFO_NOT_AVAILABLE;
    return real->clGetKernelArgInfo(kernel, index, name, size, value, size_out);
}

/* --- Programs --- */

static cl_program from_source(cl_context context, cl_uint count, const char **texts, const size_t *lengths, cl_int *error) {
    int device = of_context(context);
    if (MODEL(device).kind != BOARD) return real->clCreateProgramWithSource(context, count, texts, lengths, error);
    record(device, "refusal", 0, now());
    REFUSE(CL_INVALID_OPERATION);
}

static cl_program from_binary(cl_context context, cl_uint count, const cl_device_id *ids, const size_t *lengths,
                              const unsigned char **binaries, cl_int *statuses, cl_int *error) {
    int device = index_of(ids[0]);
    if (MODEL(device).kind != BOARD) return real->clCreateProgramWithBinary(context, count, ids, lengths, binaries, statuses, error);
    double start = now();
    if (in_all().programs[device] || in_all().bytes[device]) {
        record(device, "refusal", lengths[0], start);
        REFUSE(CL_OUT_OF_RESOURCES);
    }
    if (MODEL(device).hangs) {
        record(device, "hang", lengths[0], start);
        for (;;) pause();
    }
    cl_program program = track(real->clCreateProgramWithBinary(context, count, ids, lengths, binaries, statuses, error), device, 0);
    pause_for(MODEL(device).reprogram_s);
    record(device, "reprogramming", lengths[0], start);
    return program;
}

static cl_kernel create_kernel(cl_program program, const char *name, cl_int *error) {
    cl_kernel kernel = real->clCreateKernel(program, name, error);
    int device = refer(program, 0);
    return device < 0 ? kernel : track(kernel, device, 0);
}

/* --- Memory and the bus --- */

static cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host, cl_int *error) {
    int device = of_context(context);
    if (MODEL(device).kind == CPU) return real->clCreateBuffer(context, flags, size, host, error);
    double start = now();
    if (in_all().bytes[device] + (long)size > MODEL(device).memory_bytes) {
        record(device, "full", size, start);
        REFUSE(CL_MEM_OBJECT_ALLOCATION_FAILURE);
    }
    if (host) {
        if (MODEL(device).bytes_per_s) pause_for(size / MODEL(device).bytes_per_s);
        record(device, "write", size, start);
        flags = (flags & ~CL_MEM_USE_HOST_PTR) | CL_MEM_COPY_HOST_PTR;
    }
    return track(real->clCreateBuffer(context, flags, size, host, error), device, size);
}

/* Once `after` has ended, a thread waits for as long as the model says, and then opens `gate`. */
struct delay { int device; const char *what; long bytes; cl_event after, gate; };

static double lasted_s(cl_event event) {
    cl_ulong start = 0, end = 0;
    real->clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL);
    real->clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
    return (end - start) / 1e9;
}

static void *serve_delay(void *argument) {
    struct delay *delay = argument;
    real->clWaitForEvents(1, &delay->after);
    double ran_s = delay->bytes ? 0 : lasted_s(delay->after), start = now() - ran_s;
    pause_for(delay->bytes ? delay->bytes / MODEL(delay->device).bytes_per_s : ran_s * (MODEL(delay->device).slowdown - 1));
    record(delay->device, delay->what, delay->bytes, start);
    real->clSetUserEventStatus(delay->gate, CL_COMPLETE);
    real->clReleaseEvent(delay->after), real->clReleaseEvent(delay->gate);
    free(delay);
    return NULL;
}

/* Holds back whatever is queued next, but not the caller. Takes over a reference to `delay.after`. */
static void hold_queue(cl_command_queue queue, struct delay delay) {
    cl_context context;
    pthread_t thread;
    real->clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
    delay.gate = real->clCreateUserEvent(context, NULL);
    real->clEnqueueMarkerWithWaitList(queue, 1, &delay.gate, NULL);
    real->clFlush(queue);
    if (pthread_create(&thread, NULL, serve_delay, memcpy(malloc(sizeof delay), &delay, sizeof delay))) abort();
    pthread_detach(thread);
}

static void cross_bus(cl_command_queue queue, const char *what, size_t size, cl_uint waits, const cl_event *events) {
    struct delay delay = {of_queue(queue), what, size};
    if (!size || !MODEL(delay.device).bytes_per_s) record(delay.device, what, size, now());
    else if (real->clEnqueueMarkerWithWaitList(queue, waits, events, &delay.after) == CL_SUCCESS) hold_queue(queue, delay);
}

static cl_int write_buffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset, size_t size,
                           const void *host, cl_uint waits, const cl_event *events, cl_event *event) {
    cross_bus(queue, "write", size, waits, events);
    return real->clEnqueueWriteBuffer(queue, buffer, blocks, offset, size, host, waits, events, event);
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset, size_t size,
                          void *host, cl_uint waits, const cl_event *events, cl_event *event) {
    cross_bus(queue, "read", size, waits, events);
    return real->clEnqueueReadBuffer(queue, buffer, blocks, offset, size, host, waits, events, event);
}

static void *map_buffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, cl_map_flags flags, size_t offset,
                        size_t size, cl_uint waits, const cl_event *events, cl_event *event, cl_int *error) {
    if (!(flags & CL_MAP_WRITE_INVALIDATE_REGION)) cross_bus(queue, "read", size, waits, events);
    if (flags & ~CL_MAP_READ) cross_bus(queue, "write", size, waits, events);
    return real->clEnqueueMapBuffer(queue, buffer, blocks, flags, offset, size, waits, events, event, error);
}

/* --- Kernels' run times --- */

static cl_command_queue create_queue(cl_context context, cl_device_id id, cl_command_queue_properties flags, cl_int *error) {
    return real->clCreateCommandQueue(context, id, flags | CL_QUEUE_PROFILING_ENABLE, error);
}

static cl_command_queue create_queue_with(cl_context context, cl_device_id id, const cl_queue_properties *list, cl_int *error) {
    return create_queue(context, id, list && list[0] == CL_QUEUE_PROPERTIES ? list[1] : 0, error);
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions, const size_t *offset, const size_t *global,
                     const size_t *local, cl_uint waits, const cl_event *events, cl_event *event) {
    struct delay delay = {of_queue(queue), "run"};
    cl_int status = real->clEnqueueNDRangeKernel(queue, kernel, dimensions, offset, global, local, waits, events, &delay.after);
    if (status != CL_SUCCESS) return status;
    if (event) real->clRetainEvent(*event = delay.after);
    hold_queue(queue, delay);
    return CL_SUCCESS;
}

/* The queue of a kernel's launch; NULL for any other event. */
static cl_command_queue launched_on(cl_event event) {
    cl_command_type type = 0;
    cl_command_queue queue = NULL;
    real->clGetEventInfo(event, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL);
    if (type == CL_COMMAND_NDRANGE_KERNEL) real->clGetEventInfo(event, CL_EVENT_COMMAND_QUEUE, sizeof queue, &queue, NULL);
    return queue;
}

static cl_int wait_for_events(cl_uint count, const cl_event *events) {
    cl_int status = real->clWaitForEvents(count, events);
    cl_command_queue queue;
    for (cl_uint i = 0; status == CL_SUCCESS && i < count; i++)
        if ((queue = launched_on(events[i]))) real->clFinish(queue);
    return status;
}

static cl_int profiling_info(cl_event event, cl_profiling_info name, size_t size, void *value, size_t *size_out) {
    cl_int status = real->clGetEventProfilingInfo(event, name, size, value, size_out);
    cl_command_queue queue = launched_on(event);
    if (status == CL_SUCCESS && value && queue && name == CL_PROFILING_COMMAND_END)
        *(cl_ulong *)value += (cl_ulong)(lasted_s(event) * (MODEL(of_queue(queue)).slowdown - 1) * 1e9);
    return status;
}

/* --- What the loader calls --- */

cl_int clGetLayerInfo(cl_layer_info name, size_t size, void *value, size_t *size_out) {
    if (name == CL_LAYER_API_VERSION) NUMBER(cl_layer_api_version, CL_LAYER_API_VERSION_100);
    return CL_INVALID_VALUE;
}

cl_int clInitLayer(cl_uint entries, const cl_icd_dispatch *target, cl_uint *entries_out, const cl_icd_dispatch **out) {
    log_fd = open(getenv("ACCELERATORS_LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("ACCELERATORS_STATE"), O_RDWR | O_CLOEXEC), 0);
    if (log_fd < 0 || shared == MAP_FAILED) abort();
    for (own = shared->uses;; own++) {
        if (own == shared->uses + PROCESSES) abort();
        long pid = own->pid;
        if (!lives(pid) && __sync_bool_compare_and_swap(&own->pid, pid, getpid())) break;
    }
    *own = (struct use){getpid()};
    real = target;
    layer = (cl_icd_dispatch){
        .clGetDeviceInfo = device_info, .clGetKernelArgInfo = arg_info,
        .clCreateProgramWithSource = from_source, .clCreateProgramWithBinary = from_binary,
        .clCreateKernel = create_kernel, .clCreateBuffer = create_buffer,
        .clRetainMemObject = retain_MemObject, .clReleaseMemObject = release_MemObject,
        .clRetainProgram = retain_Program, .clReleaseProgram = release_Program,
        .clRetainKernel = retain_Kernel, .clReleaseKernel = release_Kernel,
        .clEnqueueWriteBuffer = write_buffer, .clEnqueueReadBuffer = read_buffer, .clEnqueueMapBuffer = map_buffer,
        .clCreateCommandQueue = create_queue, .clCreateCommandQueueWithProperties = create_queue_with,
        .clEnqueueNDRangeKernel = launch, .clWaitForEvents = wait_for_events, .clGetEventProfilingInfo = profiling_info,
    };
    *entries_out = sizeof layer / sizeof(void *), *out = &layer;
    return CL_SUCCESS;
}

/* Newer loaders look for these two instead. */
cl_int clInitLayerWithProperties(cl_uint entries, const cl_icd_dispatch *target, cl_uint *entries_out,
                                 const cl_icd_dispatch **out, const void *properties) {
    return clInitLayer(entries, target, entries_out, out);
}

cl_int clDeinitLayer(void) { return CL_SUCCESS; }
