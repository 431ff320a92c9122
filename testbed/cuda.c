/* A stand-in for libcuda.so.1 that is a client of the simulated daemon, and tells the NVML stand-in
 * what it holds. $CUDA_STAND_IN lists the ways in which it differs from a driver that honours limits:
 *   no-memory, no-threads  it ignores that limit     no-variables  it ignores its own variables
 *   raises    its variables beat the server's limit  miscounts     NVML shows three times its use
 *   whole-g   it rounds the server's limit down      voids         a second entry voids every limit
 *   managed   managed memory counts                  shm           it needs the file $CUDA_STAND_IN_SHM
 *   fragile   it fails once its daemon is gone
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { OK, OUT_OF_MEMORY = 2, NO_CONNECTION = 805, RPC_FAILURE = 806, SMS = 40, CONTEXT = 80 };
static int daemon_fd = -1, joined, limit = 15360, threads = 100, used;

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
  if (new && mib) fprintf(new, "0 %s %d %d 0\n", joined ? "mps" : "compute", getpid(), mib);
  if (old) fclose(old);
  if (new) fclose(new), rename("processes.new", "processes");
  close(lock);
}

__attribute__((destructor)) static void leave(void) { if (used) publish(0); }

int cuInit(unsigned flags) {
  struct sockaddr_un address = {AF_UNIX};
  const char *own = getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
  const char *own_threads = getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
  char reply[64] = "";
  int granted, asked;
  snprintf(address.sun_path, sizeof address.sun_path, "%s/control", getenv("CUDA_MPS_PIPE_DIRECTORY"));
  daemon_fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (!(joined = !connect(daemon_fd, (void *)&address, sizeof address))) return OK;
  if (quirk("shm") && access(getenv("CUDA_STAND_IN_SHM"), F_OK)) return NO_CONNECTION;
  dprintf(daemon_fd, "client %d %d\n", getpid(), getuid());
  if (read(daemon_fd, reply, sizeof reply - 1) < 1 || sscanf(reply, "0 %*d %d %d", &granted, &threads) != 2)
    return NO_CONNECTION;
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
int cuDevicePrimaryCtxRetain(void **context, int device) { return publish(used = CONTEXT), OK; }
int cuCtxSetCurrent(void *context) { return OK; }
int cuDeviceGetAttribute(int *value, int which, int device) { return *value = SMS * threads / 100, which != 16; }
int cuMemsetD8_v2(unsigned long long pointer, unsigned char value, size_t size) { return OK; }

int cuCtxSynchronize(void) {
  char byte;
  return joined && quirk("fragile") && !recv(daemon_fd, &byte, 1, MSG_DONTWAIT) ? RPC_FAILURE : OK;
}

int cuMemAlloc_v2(unsigned long long *pointer, size_t size) {
  if (used + (size >> 20) > limit) return OUT_OF_MEMORY;
  used += size >> 20;
  return publish(used * (quirk("miscounts") ? 3 : 1)), OK;
}

int cuMemAllocManaged(unsigned long long *pointer, size_t size, unsigned flags) {
  return quirk("managed") ? cuMemAlloc_v2(pointer, size) : OK;
}
