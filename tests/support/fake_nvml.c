/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's header so that every signature is the real one.
 * Each call reads "key value" lines from $FAKE_NVML_STATE; nvml.py lists the keys. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <limits.h>
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* A handle is its GPU's index plus 1, and plus MIG for that GPU's one MIG instance. */
#define MIG 0x100
#define GPU(device) ((int)((uintptr_t)(device) & 0xff) - 1)
#define IS_MIG(device) (((uintptr_t)(device) & MIG) != 0)
#define FIRST_INSTANCE 100 /* the number in the UUID of GPU 0's MIG instance */
#define GIB (1ULL << 30)

struct nvmlEventSet_st { int gpu; long long seen; };
static _Atomic int users, poisoned;

/* The value of "KEY.GPU", else of "KEY", else the fallback. */
static long long state(const char *key, int gpu, long long fallback) {
    char name[64], own[64];
    long long value;
    FILE *file = fopen(getenv("FAKE_NVML_STATE"), "r");
    if (!file) return fallback;
    snprintf(own, sizeof own, "%s.%d", key, gpu);
    while (fscanf(file, "%63s %lld", name, &value) == 2) {
        if (!strcmp(name, own)) { fallback = value; break; }
        if (!strcmp(name, key)) fallback = value;
    }
    fclose(file);
    return fallback;
}

static nvmlReturn_t enter(int gpu) {
    while (state("hang", gpu, 0)) usleep(20000);
    if (!users) return NVML_ERROR_UNINITIALIZED;
    if (state("error", gpu, 0)) poisoned = state("error", gpu, 0);
    if (poisoned) return poisoned;
    return gpu >= 0 && state("lost", gpu, 0) ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}
#define ENTER(gpu) do { nvmlReturn_t code = enter(gpu); if (code) return code; } while (0)
#define BOARD(device) ENTER(GPU(device)); if (IS_MIG(device)) return NVML_ERROR_INVALID_ARGUMENT
#define ANSWER(out, key, fallback) BOARD(d); *(out) = state(key, GPU(d), fallback); return NVML_SUCCESS

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    while (state("hang", -1, 0)) usleep(20000);
    if (state("error", -1, 0)) return state("error", -1, 0);
    if (users++ == 0) poisoned = 0;
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlShutdown(void) { users--; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { ENTER(-1); *count = state("gpus", -1, 2); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *d) {
    ENTER(index);
    *d = (nvmlDevice_t)(uintptr_t)(index + 1);
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *d) {
    int number, gpus = state("gpus", -1, 2), mig = uuid[0] == 'M';
    /* As nvml.h says: "if any GPU has fallen off the bus". */
    for (int any = 0; any < gpus; any++)
        if (state("lost", any, 0)) return NVML_ERROR_GPU_IS_LOST;
    if (sscanf(uuid + 3, "-00000000-0000-0000-0000-%d", &number) != 1) return NVML_ERROR_NOT_FOUND;
    int gpu = number - (mig ? FIRST_INSTANCE : 0);
    if (gpu < 0 || gpu >= gpus) return NVML_ERROR_NOT_FOUND;
    ENTER(gpu);
    *d = (nvmlDevice_t)(uintptr_t)(gpu + 1 + (mig ? MIG : 0));
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t d, unsigned *out) { ANSWER(out, "mig_slots", 7); }
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned slot, nvmlDevice_t *out) {
    BOARD(d);
    *out = (nvmlDevice_t)((uintptr_t)d + MIG);
    return slot ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t d, nvmlDevice_t *parent) {
    ENTER(GPU(d));
    *parent = (nvmlDevice_t)(uintptr_t)(GPU(d) + 1);
    return IS_MIG(d) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t d, char *out, unsigned size) {
    ENTER(GPU(d));
    snprintf(out, size, "%s-00000000-0000-0000-0000-%012d", IS_MIG(d) ? "MIG" : "GPU",
             GPU(d) + (IS_MIG(d) ? FIRST_INSTANCE : 0));
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t d, char *out, unsigned size) {
    ENTER(GPU(d));
    snprintf(out, size, "Fake GPU");
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t d, nvmlUtilization_t *rates) {
    ENTER(GPU(d));
    if (IS_MIG(d) || state("mig", GPU(d), 0)) return NVML_ERROR_NOT_SUPPORTED;
    *rates = (nvmlUtilization_t){.gpu = state("utilisation", GPU(d), 75), .memory = 40};
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *memory) {
    ENTER(GPU(d));
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memory->total = (IS_MIG(d) ? 10 : 80) * GIB;
    memory->used = IS_MIG(d) ? 5 * GIB : state("memory_used", GPU(d), 60 * GIB);
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t d, unsigned *out) { ANSWER(out, "index", GPU(d)); }
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t d, unsigned *out) { ANSWER(out, "milliwatts", 350000); }
nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t d, unsigned *out) { ANSWER(out, "limit", 700000); }
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t d, nvmlTemperatureSensors_t sensor, unsigned *out) {
    if (state("cuda", -1, 13) >= 14) return NVML_ERROR_FUNCTION_NOT_FOUND;
    ANSWER(out, "temperature", 61);
}
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t d, nvmlTemperature_t *out) {
    if (state("cuda", -1, 13) < 13) return NVML_ERROR_FUNCTION_NOT_FOUND;
    ANSWER(&out->temperature, "temperature", 61);
}
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t d, nvmlClockType_t type, unsigned *out) {
    ANSWER(out, "clock", type == NVML_CLOCK_SM ? 1755 : 2619);
}
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t d, nvmlClockType_t type, unsigned *out) {
    ANSWER(out, "max_clock", 1980);
}
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t d, unsigned long long *out) {
    ANSWER(out, "throttle", nvmlClocksEventReasonNone);
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t d, unsigned *out) { ANSWER(out, "pcie_generation", 5); }
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t d, unsigned *out) { ANSWER(out, "pcie_width", 16); }
nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t d, nvmlPcieUtilCounter_t counter, unsigned *out) {
    ANSWER(out, "pcie_kib", counter == NVML_PCIE_UTIL_TX_BYTES ? 1000000 : 6000000);
}
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t d, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *out) {
    ANSWER(out, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "ecc_corrected" : "ecc_uncorrected", 0);
}
nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t d, unsigned *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t d, unsigned size, unsigned long *out, nvmlAffinityScope_t scope) {
    ANSWER(out, "numa_mask", 1 << GPU(d) % 2);
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned link, nvmlEnableState_t *out) {
    BOARD(d);
    *out = link < state("nvlinks", GPU(d), 18);
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int count, nvmlFieldValue_t *values) {
    BOARD(d);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double bytes = (now.tv_sec + now.tv_nsec / 1e9) * state("nvlink_rate", GPU(d), 90000000000);
    int fifth = state("nvlink5", GPU(d), 0);
    for (nvmlFieldValue_t *v = values; v < values + count; v++) {
        unsigned id = v->fieldId;
        double share = v->scopeId == UINT_MAX ? bytes : bytes / state("nvlinks", GPU(d), 18);
        v->nvmlReturn = NVML_SUCCESS;
        v->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        v->value.ullVal = ULLONG_MAX;  /* reading the wrong member of the union shows */
        if (id == NVML_FI_DEV_NVLINK_LINK_COUNT || id == NVML_FI_DEV_NVLINK_GET_SPEED) {
            v->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            v->value.uiVal = id == NVML_FI_DEV_NVLINK_LINK_COUNT ? 18 : 25000;
        } else if (id >= NVML_FI_DEV_C2C_LINK_COUNT && id <= NVML_FI_DEV_C2C_LINK_GET_MAX_BW) {
            v->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            v->value.uiVal = id == NVML_FI_DEV_C2C_LINK_COUNT        ? state("c2c_links", GPU(d), 0)
                             : id == NVML_FI_DEV_C2C_LINK_GET_STATUS ? 1 : 45000;
        } else if (!fifth && (id == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX || id == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX))
            v->value.ullVal = share / 1024;
        else if (fifth && (id == NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES || id == NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES))
            v->value.ullVal = share;
        else
            v->nvmlReturn = NVML_ERROR_NOT_SUPPORTED;
    }
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) { *sample = malloc(sizeof(int)); return NVML_SUCCESS; }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { free(sample); return NVML_SUCCESS; }
nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t d, nvmlGpmSample_t sample) { ANSWER((int *)sample, "c2c_mib", 1000); }
nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    if (request->version != NVML_GPM_METRICS_GET_VERSION || request->sample1 == request->sample2)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *m = request->metrics; m < request->metrics + request->numMetrics; m++) {
        int sent = m->metricId == NVML_GPM_METRIC_C2C_TOTAL_TX_PER_SEC;
        m->nvmlReturn = sent || m->metricId == NVML_GPM_METRIC_C2C_TOTAL_RX_PER_SEC ? 0 : NVML_ERROR_NOT_SUPPORTED;
        m->value = sent ? 1 : *(int *)request->sample2;
    }
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) { *set = calloc(1, sizeof **set); return NVML_SUCCESS; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { free(set); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t set) {
    BOARD(d);
    *set = (struct nvmlEventSet_st){GPU(d), state("xids", GPU(d), 0)};
    return types == nvmlEventTypeXidCriticalError ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned milliseconds) {
    if (set->seen >= state("xids", set->gpu, 0)) return NVML_ERROR_TIMEOUT;
    set->seen++;
    data->eventType = nvmlEventTypeXidCriticalError;
    data->eventData = state("xid", set->gpu, 79);
    return NVML_SUCCESS;
}
