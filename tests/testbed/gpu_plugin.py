"""python -m tests.testbed.gpu_plugin DRIVER-DIRECTORY: play NVIDIA's device plugin.

It offers the NVML stand-in's GPUs to the real kubelet as nvidia.com/gpu, and gives a container the
driver and one of them. Unlike NVIDIA's, it reports no GPU as unhealthy, and hands out the lowest.
"""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from mps_agent.k8s.protos import deviceplugin_pb2 as api

SOCKETS = Path("/var/lib/kubelet/device-plugins")
OWN = SOCKETS / "nvidia-gpu.sock"
OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)


def list_and_watch(driver, context):
    offered = None
    while context.is_active():
        number = len((driver / "nvml/gpus").read_text().splitlines())
        if number and number != offered:  # an empty file is being written
            offered = number
            devices = [{"ID": str(index), "health": "Healthy"} for index in range(number)]
            yield api.ListAndWatchResponse(devices=devices).SerializeToString()
        time.sleep(0.2)


def prefer(request):
    (wish,) = api.PreferredAllocationRequest.FromString(request).container_requests
    lowest = sorted(wish.available_deviceIDs, key=int)[: wish.allocation_size]
    return api.PreferredAllocationResponse(container_responses=[{"deviceIDs": lowest}])


def allocate(driver, request):
    (wish,) = api.AllocateRequest.FromString(request).container_requests
    mount = {"container_path": "/usr/local/nvidia", "host_path": str(driver), "read_only": True}
    given = {"envs": {"NVML_STAND_IN_GPU": wish.devices_ids[0]}, "mounts": [mount]}
    return api.AllocateResponse(container_responses=[given])


def serve(driver):
    """Serve until the kubelet deletes our socket, as it does when it starts."""

    def unary(answer):
        return grpc.unary_unary_rpc_method_handler(
            lambda asked, _: answer(asked).SerializeToString()
        )

    methods = {
        "GetDevicePluginOptions": unary(lambda _: OPTIONS),
        "GetPreferredAllocation": unary(prefer),
        "Allocate": unary(lambda request: allocate(driver, request)),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(
            lambda _, context: list_and_watch(driver, context)
        ),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix:{OWN}")
    server.start()
    offer = api.RegisterRequest(
        version="v1beta1", endpoint=OWN.name, resource_name="nvidia.com/gpu", options=OPTIONS
    )
    kubelet = grpc.insecure_channel(f"unix:{SOCKETS}/kubelet.sock")
    with kubelet, contextlib.suppress(grpc.RpcError):  # the kubelet is not back yet
        kubelet.unary_unary("/v1beta1.Registration/Register")(offer.SerializeToString(), 10)
        while OWN.exists():
            time.sleep(0.2)
    server.stop(0).wait()


if __name__ == "__main__":
    while True:
        serve(Path(sys.argv[1]))
        time.sleep(0.2)
