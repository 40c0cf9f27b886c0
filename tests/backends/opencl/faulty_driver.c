/* An OpenCL driver with faults to order. It takes all of PoCL's devices but the first, and offers
 * them as the GPUs of a platform of its own. Set POCL_DEVICES="pthread pthread ..." for how many.
 *
 *   FAULTY_POCL      the path of PoCL's library
 *   FAULTY           faults, such as "hang-at-load" or "no-queue integrated"
 *   FAULTY_SLOTS     a digit for each GPU, such as "53": its number on the PCI bus
 *   FAULTY_PREAMBLE  text to put before each program
 *   FAULTY_LOG       a file that gains a line at each load, context, and program made from source,
 *                    and for the local memory of each launch
 */
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Places in the table of functions that every OpenCL object begins with. */
enum { PLATFORM_INFO = 1, DEVICE_IDS, DEVICE_INFO, CONTEXT, CONTEXT_INFO = 8, QUEUE, BUFFER = 14,
       PROGRAM = 26, KERNEL_INFO = 39, GROUP_INFO, EVENT_INFO = 42, LAUNCH = 59,
       USER_EVENT = 84, FUNCTIONS };

static void *real[FUNCTIONS];
static struct { void **functions; } platform;
static void *devices[8];
static unsigned count;
static void *failed_event;

#define CALL(type, place, ...) ((type (*)())real[place])(__VA_ARGS__)

static int has(const char *fault) { return getenv("FAULTY") && strstr(getenv("FAULTY"), fault); }

static void fail_if(const char *hang, const char *crash) {
    while (has(hang)) sleep(1);
    if (has(crash)) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
}

static void note(const char *event) {
    FILE *log = getenv("FAULTY_LOG") ? fopen(getenv("FAULTY_LOG"), "a") : NULL;
    if (log) fprintf(log, "%s\n", event), fclose(log);
}

static int number(void *device) {
    for (unsigned n = 1; n < count; n++) if (devices[n] == device) return n;
    return 0;
}

static int is_ours(void *context) {
    void *device;
    CALL(int, CONTEXT_INFO, context, 0x1081, sizeof device, &device, NULL);
    return number(device);
}

static int answer(const void *data, size_t size, void *value, size_t *size_out) {
    if (value) memcpy(value, data, size);
    if (size_out) *size_out = size;
    return 0;
}

#define TEXT(x) answer(x, strlen(x) + 1, value, size_out)
#define VALUE(type, x) answer(&(type){x}, sizeof(type), value, size_out)

int clGetPlatformInfo(void *id, unsigned what, size_t size, void *value, size_t *size_out) {
    if (id != &platform) return CALL(int, PLATFORM_INFO, id, what, size, value, size_out);
    if (what == 0x0901) return TEXT("OpenCL 1.2 Faulty");
    if (what == 0x0904) return TEXT("cl_khr_icd");
    if (has("apple")) return TEXT("Apple");
    if (has("layer")) return TEXT("OpenCLOn12");
    if (has("rusticl")) return TEXT("rusticl");
    return has("clover") ? TEXT("Clover") : TEXT("Faulty");
}

static int device_ids(void *id, uint64_t type, unsigned room, void **found, unsigned *total) {
    int ours = id == &platform;
    if (ours && has("empty")) return -1; /* CL_DEVICE_NOT_FOUND */
    unsigned n = ours ? count - 1 : 1;
    if (found) memcpy(found, devices + ours, (room < n ? room : n) * sizeof(void *));
    if (total) *total = n;
    return 0;
}

/* Each maker has its own way to say which card this is. 1 stands for any other question. */
static int card_info(void *id, unsigned what, void *value, size_t *size_out) {
    unsigned bus = getenv("FAULTY_SLOTS")[number(id) - 1] - '0';
    if (has("amd")) {
        char topology[24] = {1, [21] = bus, 2, 1};
        if (what == 0x1001) return VALUE(unsigned, 0x1002);
        if (what == 0x1030) return TEXT("cl_amd_device_attribute_query");
        if (what == 0x4034) return VALUE(unsigned, 0x73BF);
        if (what == 0x4037) return answer(topology, sizeof topology, value, size_out);
        if (what == 0x4038) return TEXT("AMD Radeon RX 6800");
    } else if (has("nvidia")) {
        if (what == 0x1001) return VALUE(unsigned, 0x10DE);
        if (what == 0x1030) return TEXT("cl_nv_device_attribute_query");
        if (what == 0x4008) return VALUE(unsigned, bus);
        if (what == 0x4009) return VALUE(unsigned, 2 << 3 | 1);
    } else {
        unsigned place[] = {0, bus, 2, 1};
        if (what == 0x1001) return VALUE(unsigned, 0x8086);
        if (what == 0x1030) return TEXT("cl_khr_pci_bus_info cl_intel_device_attribute_query");
        if (what == 0x410F) return answer(place, sizeof place, value, size_out);
        if (what == 0x4251) return VALUE(unsigned, 0x56A0);
    }
    return 1;
}

static int device_info(void *id, unsigned what, size_t size, void *value, size_t *size_out) {
    if (number(id)) {
        if (getenv("FAULTY_SLOTS") && !card_info(id, what, value, size_out)) return 0;
        if (what == 0x1030 && has("xmx"))
            return TEXT("cl_intel_subgroups cl_intel_required_subgroup_size "
                        "cl_intel_subgroup_matrix_multiply_accumulate");
        if (what == 0x4108 && has("xmx")) return VALUE(size_t, 8);        /* its subgroups' size */
        if (what == 0x1000) return VALUE(uint64_t, has("apple") ? 2 : 4); /* a CPU, or a GPU */
        if (what == 0x1002 && has("layer")) return VALUE(unsigned, 1);    /* compute unit */
        if (what == 0x1022 && has("-local")) return VALUE(unsigned, 1);   /* of its own */
        if (what == 0x1023 && has("small-local")) return VALUE(uint64_t, 1024);
        if (what == 0x102E && has("no-int64")) return TEXT("EMBEDDED_PROFILE");
        if (what == 0x102B) return TEXT("Unheard-of 9000");
        if (what == 0x102D) return has("updated") ? TEXT("2.0") : TEXT("1.0");
        if (what == 0x1031) return VALUE(void *, &platform);
        if (what == 0x1035) return VALUE(unsigned, has("integrated") != 0);
        if (what == 0x102F && has("opencl-1.1")) return TEXT("OpenCL 1.1 Faulty");
        if (what == 0x1030 && (has("no-float64") || has("no-int64"))) return TEXT("cl_khr_icd");
    }
    return CALL(int, DEVICE_INFO, id, what, size, value, size_out);
}

static void *context(void *options, unsigned n, void **ids, void *notify, void *data, int *error) {
    if (number(ids[0])) note("context");
    return CALL(void *, CONTEXT, options, n, ids, notify, data, error);
}

static void *queue(void *owner, void *device, uint64_t options, int *error) {
    int is_faulty = has("first-only") ? number(device) == 1 : number(device);
    if (is_faulty) fail_if("hang-at-queue", "crash-at-queue");
    if (is_faulty && has("no-queue")) return *error = -6, NULL;
    return CALL(void *, QUEUE, owner, device, options, error);
}

/* As when another program holds most of the memory: the device's stated size is of no help. */
static void *buffer(void *owner, uint64_t flags, size_t size, void *host, int *error) {
    if (is_ours(owner) && has("crowded") && size > 1 << 20) return *error = -4, NULL;
    return CALL(void *, BUFFER, owner, flags, size, host, error);
}

static void *program(void *owner, unsigned n, const char **texts, size_t *lengths, int *error) {
    if (!is_ours(owner)) return CALL(void *, PROGRAM, owner, n, texts, lengths, error);
    if (strstr(texts[0], "void arithmetic")) note("measured");
    else if (!strstr(texts[0], "square")) note("source");
    if (strstr(texts[0], "tanh")) fail_if("hang-at-tanh", "crash-at-tanh");
    if (strstr(texts[0], "matrix_mad")) fail_if("hang-at-matrix", "crash-at-matrix");
    const char *parts[] = {getenv("FAULTY_PREAMBLE") ?: "", "\n", texts[0]};
    return CALL(void *, PROGRAM, owner, 3, parts, NULL, error);
}

static int group_info(void *kernel, void *id, unsigned what, size_t size, void *value,
                      size_t *size_out) {
    char name[64];
    CALL(int, KERNEL_INFO, kernel, 0x1190, sizeof name, name, NULL);
    int is_heavy = strcmp(name, "square"); /* any but the probe's */
    if (number(id) && what == 0x11B0 && is_heavy && has("few-registers")) return VALUE(size_t, 24);
    return CALL(int, GROUP_INFO, kernel, id, what, size, value, size_out);
}

static int launch(void *commands, void *kernel, unsigned axes, void *offset, void *items,
                  void *group, unsigned waits, void *events, void *event) {
    uint64_t bytes = 0;
    char line[32];
    CALL(int, GROUP_INFO, kernel, devices[1], 0x11B2, sizeof bytes, &bytes, NULL);
    if (has("-local")) sprintf(line, "local=%lu", bytes), note(line);

    char name[64];
    void *owner, *never;
    CALL(int, KERNEL_INFO, kernel, 0x1190, sizeof name, name, NULL);
    CALL(int, KERNEL_INFO, kernel, 0x1193, sizeof owner, &owner, NULL);
    int is_faulty = is_ours(owner) && strcmp(name, "square");
    if (is_faulty && has("launch-never-ends"))
        never = CALL(void *, USER_EVENT, owner, NULL), waits = 1, events = &never;
    int error = CALL(int, LAUNCH, commands, kernel, axes, offset, items, group, waits, events,
                     event);
    if (is_faulty && has("one-launch-fails") && !failed_event) failed_event = *(void **)event;
    return error;
}

/* The commands after the one that has failed say that they succeeded. */
static int event_info(void *event, unsigned what, size_t size, void *value, size_t *size_out) {
    if (event == failed_event && what == 0x11D3) return VALUE(int, -9999);
    return CALL(int, EVENT_INFO, event, what, size, value, size_out);
}

static void take_over(void) {
    void *pocl = dlopen(getenv("FAULTY_POCL"), RTLD_NOW), ***theirs;
    void *(*find)(const char *) = dlsym(pocl, "clGetExtensionFunctionAddress");
    ((int (*)())find("clIcdGetPlatformIDsKHR"))(1, &theirs, NULL);
    void **table = platform.functions = *theirs;
    memcpy(real, table, sizeof real);
    CALL(int, DEVICE_IDS, theirs, (uint64_t)0xFFFFFFFF, 8, devices, &count);

    uintptr_t page = (uintptr_t)table & -(uintptr_t)getpagesize();
    mprotect((void *)page, (uintptr_t)(table + FUNCTIONS) - page, PROT_READ | PROT_WRITE);
    table[PLATFORM_INFO] = clGetPlatformInfo, table[DEVICE_IDS] = device_ids;
    table[DEVICE_INFO] = device_info, table[CONTEXT] = context, table[QUEUE] = queue;
    table[BUFFER] = buffer, table[PROGRAM] = program, table[GROUP_INFO] = group_info;
    table[LAUNCH] = launch, table[EVENT_INFO] = event_info;
}

static int platform_ids(unsigned room, void **found, unsigned *total) {
    if (!platform.functions) {
        note("loaded");
        fail_if("hang-at-load", "crash-at-load");
        take_over();
    }
    if (found) *found = &platform;
    if (total) *total = 1;
    return 0;
}

void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clGetPlatformInfo")) return clGetPlatformInfo;
    return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : platform_ids;
}
