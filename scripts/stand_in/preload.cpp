// Loaded through LD_PRELOAD, this gives stand-in GPUs to any process that starts llama.cpp.
// An RPC server takes one client at a time, so each process starts servers of its own.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-rpc.h"

[[noreturn]] static void fail(const char * cause) {
    fprintf(stderr, "error: the stand-in GPU %s\n", cause);
    _exit(1);
}

static const char * setting(const char * name) {
    const char * value = getenv(name);
    if (!value) fail("must be started by `python -m scripts.stand_in`");
    return value;
}

static sockaddr_in free_address() {
    sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof address;
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(probe, (sockaddr *) &address, size) || getsockname(probe, (sockaddr *) &address, &size)) {
        fail("finds no free port on loopback");
    }
    close(probe);
    return address;
}

static bool listens(const sockaddr_in & address) {
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    const bool connected = !connect(probe, (const sockaddr *) &address, sizeof address);
    close(probe);
    return connected;
}

// Returns the server's endpoint. The pipe's writing end stays open until this process ends.
static std::string start_server(const std::string & mib) {
    const sockaddr_in address = free_address();
    const std::string port = std::to_string(ntohs(address.sin_port));
    const char * arguments[] = {
        setting("STAND_IN_SERVER"), port.c_str(), mib.c_str(), setting("STAND_IN_THREADS"), nullptr};
    int lifeline[2];
    if (pipe2(lifeline, O_CLOEXEC)) fail("cannot open a pipe");
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, lifeline[0], STDIN_FILENO);
    // In a process group of its own, the server outlasts a Ctrl-C that its client handles.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t server;
    if (posix_spawn(&server, arguments[0], &files, &attributes, (char **) arguments, environ)) {
        fail("cannot start its server");
    }
    close(lifeline[0]);
    while (!listens(address)) {
        if (waitpid(server, nullptr, WNOHANG)) fail("lost its server at the start");
        usleep(5000);
    }
    return "127.0.0.1:" + port;
}

// A real GPU takes over the products of large batches even when their weights are in RAM, which
// changes the size of its compute buffer. The RPC back end by itself never does.
static bool takes_over(ggml_backend_dev_t, const ggml_tensor * node) {
    if (node->op == GGML_OP_GET_ROWS) return false;
    if (node->op == GGML_OP_MUL_MAT_ID) return node->ne[2] >= 32;
    return (node->op == GGML_OP_MUL_MAT ? node->ne[1] : ggml_nrows(node)) >= 32;
}

// Plain RAM stands in for pinned memory, under a name that llama.cpp's log shows.
static ggml_backend_buffer_type_t pinned_type(ggml_backend_dev_t device) {
    static ggml_backend_buffer_type type = [device] {
        ggml_backend_buffer_type copy = *ggml_backend_cpu_buffer_type();
        copy.device = device;
        copy.iface.get_name = [](ggml_backend_buffer_type_t) { return "Stand-in_Host"; };
        copy.iface.alloc_buffer = [](ggml_backend_buffer_type_t own, size_t size) {
            ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
            if (buffer) buffer->buft = own;
            return buffer;
        };
        return copy;
    }();
    return &type;
}

// The Python package can hold two copies of libggml, each with its own list of devices.
static std::set<void *> registries() {
    std::vector<std::string> paths;
    dl_iterate_phdr([](dl_phdr_info * library, size_t, void * found) {
        if (strstr(library->dlpi_name, "/libggml.so")) {
            static_cast<std::vector<std::string> *>(found)->push_back(library->dlpi_name);
        }
        return 0;
    }, &paths);
    std::set<void *> libraries;
    for (const std::string & path : paths) libraries.insert(dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD));
    return libraries;
}

static void add_devices() {
    std::istringstream sizes(setting("STAND_IN_MIB"));
    for (std::string mib; sizes >> mib;) {
        ggml_backend_reg_t backend = ggml_backend_rpc_add_server(start_server(mib).c_str());
        if (!backend) fail("does not answer");
        ggml_backend_dev_t device = ggml_backend_reg_dev_get(backend, 0);
        device->iface.offload_op = takes_over;
        device->iface.get_host_buffer_type = pinned_type;
        // The description is part of the disk cache's key, so it must not hold the port.
        device->iface.get_description = [](ggml_backend_dev_t) { return "Stand-in GPU"; };
        for (void * library : registries()) {
            ((decltype(&ggml_backend_register)) dlsym(library, "ggml_backend_register"))(backend);
        }
    }
}

// llama_backend_init asks this first, so it is the earliest moment at which libggml is loaded.
extern "C" size_t ggml_backend_reg_count() {
    static std::once_flag once;
    std::call_once(once, add_devices);
    return ((decltype(&ggml_backend_reg_count)) dlsym(*registries().begin(), "ggml_backend_reg_count"))();
}
