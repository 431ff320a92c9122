/* A stand-in for libnvidia-ml.so.1, so that the real pynvml runs without a GPU.
 * Every call reads the directory $NVML_STAND_IN afresh:
 *   gpus        one a line: UUID MIB MAJOR MIG NAME
 *   mig-N       GPU N's MIG instances, one a line: SLOT UUID GI CI MIB SMS CI-SLICES GI-SLICES
 *   processes   one a line: GPU-INDEX mps|compute|graphics PID MIB SM-PERCENT  (-1: unknown)
 *               A MIG instance's GPU-INDEX is 1000 * (SLOT + 1) + N.
 *   processes-N the same, for GPU N alone
 *   live-only   while it exists, processes that have ended are left out
 *   driver      its major version
 *   mode-N      GPU N's compute mode
 *   cores       each GPU's CUDA cores; without the file, they are unknown
 *   reserved    the MiB that the driver keeps of each GPU
 *   xids-N      GPU N's Xid errors, one a line, as XID or XID:GI; append to it
 *   ecc         each GPU's uncorrected errors since its last reset; without the file, it has no ECC
 *   recovery    the recovery action that the driver asks for; without the file, it has no such field
 *   numa-N      GPU N's NUMA node; without the file, it is unknown
 *   limits      written here, one a line: CGROUP SOFT HARD
 *   leak        the MiB that each look at the processes leaks in its caller
 *   hang-WHAT   while it exists, that call hangs   (WHAT: init, gpuN, memory, processes, mode, limits)
 *   fail-WHAT   that call returns the error number in the file
 */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
typedef struct { char uuid[96], name[96]; unsigned long long mib; int major, mig; unsigned gi, ci, sms, ci_slices, gi_slices; } gpu;
typedef struct { unsigned pid; unsigned long long bytes; unsigned gi, ci; } process;

static FILE *file(const char *prefix, const char *name, const char *mode) {
  char path[512];
  const char *dir = getenv("NVML_STAND_IN");
  snprintf(path, sizeof path, "%s/%s%s", dir ? dir : "/usr/local/nvidia/nvml", prefix, name);
  return fopen(path, mode);
}

static int number(const char *prefix, const char *name) {
  int value = 0;
  FILE *f = file(prefix, name, "re");
  if (f) { if (fscanf(f, "%d", &value) != 1) value = 0; fclose(f); }
  return value;
}

static int has(const char *name) {
  FILE *f = file("", name, "re");
  return f && !fclose(f);
}

static int trouble(const char *what) {
  for (FILE *f; (f = file("hang-", what, "re")); usleep(20000)) fclose(f);
  return number("fail-", what);
}

static int load(int index, gpu *g) {
  int found = 0;
  FILE *f = file("", "gpus", "re");
  if (!f) return 0;
  for (int i = 0; i <= index; i++)
    found = fscanf(f, "%95s %llu %d %d %95[^\n]", g->uuid, &g->mib, &g->major, &g->mig, g->name) == 5;
  fclose(f);
  return found;
}

#define INDEX(device) ((int)(intptr_t)(device) - 1)
#define CARD(device) (INDEX(device) % 1000)
#define SLOT(device) (INDEX(device) / 1000 - 1)
#define GPU(device) gpu g; if (!describe(device, &g)) return INVALID

static int describe(void *device, gpu *g) {
  char index[16];
  int found = 0, slot;
  if (!load(CARD(device), g)) return 0;
  if (SLOT(device) < 0) return 1;
  snprintf(index, sizeof index, "%d", CARD(device));
  FILE *f = g->mig ? file("mig-", index, "re") : NULL;
  while (f && !found && fscanf(f, "%d %95s %u %u %llu %u %u %u", &slot, g->uuid, &g->gi, &g->ci,
                               &g->mib, &g->sms, &g->ci_slices, &g->gi_slices) == 8)
    found = slot == SLOT(device);
  if (f) fclose(f);
  if (found) sprintf(g->name + strlen(g->name), " MIG %ug.%llugb", g->gi_slices, (g->mib + 1023) / 1024);
  return found;
}

/* As the real library does, this leaves out a GPU that a device cgroup has closed. A container
 * that has been given one GPU gets its line's number in $NVML_STAND_IN_GPU. */
static int is_hidden(int line) {
  char path[32];
  const char *given = getenv("NVML_STAND_IN_GPU");
  if (given) return line != atoi(given);
  snprintf(path, sizeof path, "/dev/nvidia%d", line);
  return access(path, R_OK | W_OK) && errno == EPERM;
}

/* As the real library holds /dev/nvidiaN, this holds device-N from first use until shutdown. */
static FILE *devices[256];

int nvmlInitWithFlags(unsigned flags) { return trouble("init"); }

int nvmlShutdown(void) {
  for (int i = 0; i < 256; i++)
    if (devices[i]) fclose(devices[i]), devices[i] = NULL;
  return OK;
}

const char *nvmlErrorString(int error) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
  int major = number("", "driver");
  snprintf(out, size, "%d.163.01", major ? major : 550);
  return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  gpu g;
  *count = 0;
  for (int line = 0; load(line, &g); line++) *count += !is_hidden(line);
  return OK;
}

static int open_card(unsigned index, void **device) {
  char what[32];
  snprintf(what, sizeof what, "gpu%u", index);
  *device = (void *)(intptr_t)(index + 1);
  GPU(*device);
  if (!devices[index]) devices[index] = file("device-", what + 3, "re");
  return trouble(what);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
  for (unsigned line = 0; line <= index && line < 256; line++) index += is_hidden(line);
  return open_card(index, device);
}

int nvmlDeviceGetMaxMigDeviceCount(void *d, unsigned *count) { *count = 7; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(void *d, unsigned slot, void **device) {
  gpu g;
  *device = (void *)((intptr_t)d + 1000 * (slot + 1));
  return describe(*device, &g) ? OK : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *d, void **card) { return open_card(CARD(d), card); }
int nvmlDeviceGetGpuInstanceId(void *d, unsigned *id) { GPU(d); *id = g.gi; return OK; }
int nvmlDeviceGetComputeInstanceId(void *d, unsigned *id) { GPU(d); *id = g.ci; return OK; }

int nvmlDeviceGetAttributes_v2(void *d, unsigned attributes[8]) {
  GPU(d);
  attributes[0] = g.sms, attributes[6] = g.gi_slices, attributes[7] = g.ci_slices;
  return SLOT(d) < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
  gpu g, part;
  for (int i = 0; load(i, &g); i++) {
    if (!strcmp(g.uuid, uuid)) return open_card(i, device);
    for (int slot = 0; g.mig && slot < 7; slot++)
      if (describe(*device = (void *)(intptr_t)(i + 1 + 1000 * (slot + 1)), &part) && !strcmp(part.uuid, uuid)) return OK;
  }
  return NOT_FOUND;
}

int nvmlDeviceGetIndex(void *d, unsigned *index) {
  *index = 0;
  for (int line = 0; line < INDEX(d); line++) *index += !is_hidden(line);
  return OK;
}

int nvmlDeviceGetMinorNumber(void *d, unsigned *minor) { *minor = INDEX(d); return OK; }
int nvmlDeviceGetUUID(void *d, char *out, unsigned n) { GPU(d); snprintf(out, n, "%s", g.uuid); return OK; }
int nvmlDeviceGetName(void *d, char *out, unsigned n) { GPU(d); snprintf(out, n, "%s", g.name); return OK; }

int nvmlDeviceGetMemoryInfo(void *d, unsigned long long memory[3]) {
  GPU(d);
  memory[0] = memory[1] = g.mib << 20;
  memory[2] = 0;
  if (g.mig && SLOT(d) < 0) return NO_PERMISSION;
  return trouble("memory");
}

int nvmlDeviceGetMemoryInfo_v2(void *d, unsigned long long memory[5]) { /* the version comes first */
  GPU(d);
  memory[1] = g.mib << 20;
  memory[2] = (unsigned long long)number("", "reserved") << 20;
  return trouble("memory");
}

int nvmlDeviceGetNumGpuCores(void *d, unsigned *cores) { return (*cores = number("", "cores")) ? OK : NOT_SUPPORTED; }

typedef struct { void *device; long read; } event_set;
typedef struct { void *device; unsigned long long type, data; unsigned gi, ci; } event;

static FILE *xids(void *device) {
  char index[16];
  snprintf(index, sizeof index, "%d", INDEX(device));
  return file("xids-", index, "re");
}

int nvmlEventSetCreate(event_set **set) { return (*set = calloc(1, sizeof **set)) ? OK : NOT_SUPPORTED; }
int nvmlEventSetFree(event_set *set) { free(set); return OK; }

int nvmlDeviceRegisterEvents(void *d, unsigned long long types, event_set *set) {
  FILE *f = xids(set->device = d);
  if (f) fseek(f, 0, SEEK_END), set->read = ftell(f), fclose(f);
  return OK;
}

int nvmlEventSetWait_v2(event_set *set, event *out, unsigned ms) {
  FILE *f = xids(set->device);
  if (!f) return TIMEOUT;
  *out = (event){set->device, 8, 0, ~0U, ~0U};
  int found = !fseek(f, set->read, SEEK_SET) && fscanf(f, "%llu", &out->data) == 1;
  if (found && fscanf(f, ":%u", &out->gi) == 1) out->ci = 0;
  if (found) set->read = ftell(f);
  fclose(f);
  return found ? OK : TIMEOUT;
}

int nvmlDeviceGetMemoryAffinity(void *d, unsigned words, unsigned long long *mask, unsigned scope) {
  char index[16];
  snprintf(index, sizeof index, "%d", INDEX(d));
  FILE *f = file("numa-", index, "re");
  if (!f) return NOT_SUPPORTED;
  int node = number("numa-", index);
  mask[node / 64] = 1ULL << node % 64;
  return fclose(f);
}

int nvmlDeviceGetCudaComputeCapability(void *d, int *major, int *minor) {
  GPU(d);
  *major = g.major;
  *minor = 0;
  return OK;
}

int nvmlDeviceGetMigMode(void *d, unsigned *current, unsigned *pending) {
  GPU(d);
  *current = *pending = g.mig;
  return g.major < 8 ? NOT_SUPPORTED : OK;
}

static FILE *processes(void *device) {
  char index[16];
  snprintf(index, sizeof index, "%d", INDEX(device));
  FILE *own = file("processes-", index, "re");
  return own ? own : file("", "processes", "re");
}

static int list(void *device, const char *wanted, unsigned *count, process *out) {
  int error = trouble("processes"), index, sm;
  unsigned room = out ? *count : 0, pid;
  long long mib;
  char kind[16];
  if (error) return error;
  *count = 0;
  FILE *f = processes(device);
  while (f && fscanf(f, "%d %15s %u %lld %d", &index, kind, &pid, &mib, &sm) == 5) {
    if (index != INDEX(device) || strcmp(kind, wanted)) continue;
    if (has("live-only") && getsid(pid) < 0) continue;
    if (*count < room) out[*count] = (process){pid, mib < 0 ? ~0ULL : (unsigned long long)mib << 20};
    ++*count;
  }
  if (f) fclose(f);
  return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(void *d, unsigned *n, process *out) { return list(d, "mps", n, out); }
int nvmlDeviceGetComputeRunningProcesses_v3(void *d, unsigned *n, process *out) {
  static void *volatile leaked;
  size_t bytes = (size_t)number("", "leak") << 20;
  if (bytes && (leaked = malloc(bytes))) memset(leaked, 1, bytes);
  return list(d, "compute", n, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(void *d, unsigned *n, process *out) { return list(d, "graphics", n, out); }

int nvmlDeviceGetTotalEccErrors(void *d, int kind, int counter, unsigned long long *count) {
  *count = kind == 1 && counter == 0 ? number("", "ecc") : 0;
  return has("ecc") ? OK : NOT_SUPPORTED;
}

typedef struct { unsigned id, scope; long long time, latency; int type, result; unsigned long long value; } field;

int nvmlDeviceGetFieldValues(void *d, int count, field *out) {
  out->result = out->id == 230 && has("recovery") ? OK : NOT_SUPPORTED;
  out->value = number("", "recovery");
  return OK;
}

typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } sample;

int nvmlDeviceGetProcessUtilization(void *d, sample *out, unsigned *count, unsigned long long since) {
  unsigned room = out ? *count : 0, pid;
  int index, sm;
  *count = 0;
  FILE *f = processes(d);
  while (f && fscanf(f, "%d %*s %u %*d %d", &index, &pid, &sm) == 3) {
    if (index != INDEX(d) || sm < 0) continue;
    if (*count < room) out[*count] = (sample){pid, since + 1, sm};
    ++*count;
  }
  if (f) fclose(f);
  return !*count ? NOT_FOUND : *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetComputeMode(void *d, int *mode) {
  char index[16];
  snprintf(index, sizeof index, "%d", INDEX(d));
  *mode = number("mode-", index);
  return OK;
}

int nvmlDeviceSetComputeMode(void *d, int mode) {
  char index[16];
  int error = SLOT(d) < 0 ? trouble("mode") : NOT_SUPPORTED;
  if (error) return error;
  snprintf(index, sizeof index, "%d", INDEX(d));
  FILE *f = file("mode-", index, "we");
  if (!f) return NOT_SUPPORTED;
  fprintf(f, "%d", mode);
  return fclose(f);
}

typedef struct { const char *cgroup; unsigned long long soft, hard; } limits;

int nvmlDeviceSetMemoryLimits_v1(void *d, limits *in) {
  int error = trouble("limits");
  FILE *f = error ? NULL : file("", "limits", "ae");
  if (!f) return error ? error : NOT_SUPPORTED;
  fprintf(f, "%s %llu %llu\n", in->cgroup, in->soft, in->hard);
  return fclose(f);
}

int nvmlDeviceGetMemoryLimits_v1(void *d, limits *out) {
  char cgroup[512];
  unsigned long long soft, hard;
  FILE *f = file("", "limits", "re");
  while (f && fscanf(f, "%511s %llu %llu", cgroup, &soft, &hard) == 3)
    if (!strcmp(cgroup, out->cgroup)) out->soft = soft, out->hard = hard;
  return f ? fclose(f) : NOT_FOUND;
}
