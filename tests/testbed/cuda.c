/* A stand-in for libcuda.so.1 that is a client of the simulated daemon, and tells the NVML stand-in
 * what it holds. $CUDA_STAND_IN lists the ways in which it differs from a driver that honours limits:
 *   no-memory, no-threads  it ignores that limit     no-variables  it ignores its own variables
 *   raises    its variables beat the server's limit  miscounts     NVML shows three times its use
 *   whole-g   it rounds the server's limit down      voids         a second entry voids every limit
 *   managed   managed memory counts                  shm           it needs the file $CUDA_STAND_IN_SHM
 *   fragile   it fails once its daemon is gone       one-user      it refuses every uid but root
 *   no-raise, no-lower     a live server ignores that change of its limits
 *   blurs     NVML shows idle clients as busy        crowded       thread limits keep no neighbour off
 *   wrong     a kernel computes a wrong value        wedges        a client that ran a kernel wedges its server
 *   tiles     cuBLAS skips a tile on under half the SMs
 *   slow-load it takes 11 s to reach the daemon      hangs         it never makes a context
 *   no-context  making a context fails               crashes       it aborts there
 *   outside   it never looks for the daemon          fills         a neighbour takes the GPU's memory just then
 *   privileged  it needs the daemon's other socket beside `control`
 * Under the name of cuBLAS it also plays one matrix product.
 * It runs no PTX. By its clock a kernel takes 1 ms on all SMs, and twice that beside a busy neighbour.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_FOUND = 500, NO_CONNECTION = 805, RPC_FAILURE = 806, SMS = 40, CONTEXT = 80, BUSY = 91 };
static int daemon_fd = -1, joined, limit = 15360, threads = 100, used, busy, product;
static unsigned rounds, block;
static double clock_ms;

static int quirk(const char *name) {
  const char *quirks = getenv("CUDA_STAND_IN");
  return quirks && strstr(quirks, name);
}

static void publish(int mib) {
  char directory[256], line[128];
  int pid, lock;
  snprintf(directory, sizeof directory, "%s/nvml", getenv("NVIDIA_TEST_RIG"));
  if (chdir(directory) || (lock = open(".", O_RDONLY)) < 0) return;
  flock(lock, LOCK_EX);
  FILE *old = fopen("processes", "r"), *new = fopen("processes.new", "w");
  while (old && new && fgets(line, sizeof line, old))
    if (sscanf(line, "%*d %*s %d", &pid) == 1 && pid != getpid()) fputs(line, new);
  const char *gpu = getenv("CUDA_STAND_IN_GPU"); /* as the NVML stand-in numbers it */
  if (new && mib) fprintf(new, "%s %s %d %d %d\n", gpu ? gpu : "0", joined ? "mps" : "compute", getpid(), mib, busy ? BUSY : quirk("blurs") ? BUSY - 1 : 0);
  if (old) fclose(old);
  if (new) fclose(new), rename("processes.new", "processes");
  close(lock);
}

static int has_busy_neighbour(void) {
  int pid, percent, found = 0;
  FILE *all = fopen("processes", "r"); /* publish has changed the directory */
  while (all && fscanf(all, "%*d %*s %d %*d %d", &pid, &percent) == 2) found |= pid != getpid() && percent == BUSY && getsid(pid) >= 0;
  if (all) fclose(all);
  return found;
}

/* Holds a client to what its server's first client got, in the direction that the server ignores. */
static void ignore_changes(int server, int *memory) {
  char path[256];
  int first_memory, first_threads;
  snprintf(path, sizeof path, "%s/server-%d", getenv("NVIDIA_TEST_RIG"), server);
  FILE *first = fopen(path, "a+");
  if (!first) return;
  if (fscanf(first, "%d %d", &first_memory, &first_threads) != 2) fprintf(first, "%d %d", *memory, threads);
  else if (quirk(*memory > first_memory ? "no-raise" : "no-lower")) *memory = first_memory, threads = first_threads;
  fclose(first);
}

__attribute__((destructor)) static void leave(void) { if (used) publish(0); }

int cuInit(unsigned flags) {
  struct sockaddr_un address = {AF_UNIX};
  if (quirk("slow-load")) sleep(11);
  if (quirk("outside")) return OK;
  snprintf(address.sun_path, sizeof address.sun_path, "%s/control", getenv("CUDA_MPS_PIPE_DIRECTORY"));
  daemon_fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (!(joined = !connect(daemon_fd, (void *)&address, sizeof address))) return OK;
  if (quirk("shm") && access(getenv("CUDA_STAND_IN_SHM"), F_OK)) return NO_CONNECTION;
  if (quirk("privileged") && access(strcat(address.sun_path, "_privileged"), F_OK)) return NO_CONNECTION;
  if (quirk("one-user") && getuid()) return NO_CONNECTION;
  dprintf(daemon_fd, "client %d %d\n", getpid(), getuid());
  return OK;
}

/* On a wedged server this is where a client hangs, after cuInit has passed. */
static int await_server(void) {
  const char *own = getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
  const char *own_threads = getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
  char reply[64] = "";
  int server, granted, asked;
  if (read(daemon_fd, reply, sizeof reply - 1) < 1 || sscanf(reply, "0 %d %d %d", &server, &granted, &threads) != 3)
    return NO_CONNECTION;
  if (quirk("no-raise") || quirk("no-lower")) ignore_changes(server, &granted);
  if (granted) limit = quirk("whole-g") ? granted / 1024 * 1024 : granted;
  if (!quirk("no-variables")) {
    if (own && sscanf(own, "0=%dM", &asked) == 1 && (asked < limit || quirk("raises"))) limit = asked;
    if (own_threads && atoi(own_threads) < threads) threads = atoi(own_threads);
  }
  if (quirk("no-memory") || (quirk("voids") && own && strchr(own, ','))) limit = 15360;
  if (quirk("no-threads")) threads = 100;
  return OK;
}

int cuDeviceGet(int *device, int ordinal) { return *device = 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
  int result = joined ? await_server() : OK;
  if (quirk("crashes")) abort();
  while (quirk("hangs")) pause();
  if (result || quirk("no-context")) return result ? result : OUT_OF_MEMORY;
  return publish(used = CONTEXT), OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = (size_t)(limit - used) << 20, *total = 15360UL << 20, OK; }
int cuCtxSetCurrent(void *context) { return OK; }
int cuDeviceGetAttribute(int *value, int which, int device) { return *value = SMS * threads / 100, which != 16; }
int cuMemsetD8_v2(unsigned long long pointer, unsigned char value, size_t size) { return OK; }

int cuCtxSynchronize(void) {
  char byte;
  if (busy) usleep(1000); /* so that a working client leaves the CPU to others */
  return joined && quirk("fragile") && !recv(daemon_fd, &byte, 1, MSG_DONTWAIT) ? RPC_FAILURE : OK;
}

int cuMemAlloc_v2(unsigned long long *pointer, size_t size) {
  if (quirk("fills")) return system("echo 0 compute 1 15000 0 >>processes"), OUT_OF_MEMORY;
  if (used + (size >> 20) > limit) return OUT_OF_MEMORY;
  used += size >> 20;
  return publish(used * (quirk("miscounts") ? 3 : 1)), OK;
}

int cuMemAllocManaged(unsigned long long *pointer, size_t size, unsigned flags) {
  return quirk("managed") ? cuMemAlloc_v2(pointer, size) : OK;
}

int cuModuleLoadData(void **module, const char *image) { return *module = strdup(image), OK; }

int cuModuleGetFunction(void **function, char *module, const char *name) {
  char entry[64];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  return (*function = strstr(module, entry)) ? OK : NOT_FOUND;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
  if (!function || !grid_x || grid_y * grid_z * block_y * block_z != 1 || extra) return INVALID_VALUE;
  rounds = *(unsigned *)parameters[1], block = block_x;
  if (!busy && quirk("wedges")) dprintf(daemon_fd, "wedge\n");
  if (!busy) busy = 1, publish(used);
  clock_ms += 100.0 / threads * ((threads > 50 || quirk("crowded")) && has_busy_neighbour() ? 2 : 1);
  return OK;
}

/* Only the last thread's result is ever looked at. */
int cuMemcpyDtoH_v2(unsigned *results, unsigned long long pointer, size_t size) {
  unsigned value = block - 1;
  if (product) {
    for (size_t i = quirk("tiles") && threads < 50 ? 64 : 0; i < size / 4; i++) results[i] = 0x44004400;
    return OK;
  }
  if (size != block * sizeof value) return INVALID_VALUE;
  for (unsigned i = quirk("wrong"); i < rounds; i++) value = value * 1664525 + 1013904223;
  return results[block - 1] = value, OK;
}

int cuMemsetD16_v2(unsigned long long pointer, unsigned short value, size_t count) { return OK; }
int cublasCreate_v2(void **handle) { return OK; }

int cublasGemmEx(void *handle, int op_a, int op_b, int m, int n, int k, float *alpha, void *a, int a_type, int lda, void *b,
                 int b_type, int ldb, float *beta, void *c, int c_type, int ldc, int compute, int algorithm) {
  product = *alpha == 1 && *beta == 0 && k == 4096 && a_type == 14 && b_type == 14 && c_type == 14 && compute == 68 && algorithm == -1;
  return product ? OK : INVALID_VALUE;
}

int cuEventCreate(double **event, unsigned flags) { return *event = malloc(sizeof **event), OK; }
int cuEventRecord(double *event, void *stream) { return *event = clock_ms, OK; }
int cuEventElapsedTime(float *ms, double *start, double *end) { return *ms = *end - *start, OK; }
