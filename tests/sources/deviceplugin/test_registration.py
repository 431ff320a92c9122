"""A starting kubelet deletes the plugins' sockets, and soon fails pods whose plugin is missing."""

import asyncio
import socket

from mps_agent.k8s import kubelet as calls
from mps_agent.sources.deviceplugin.endpoint import Endpoint


class StartingKubelet(calls.Kubelet):
    """It starts at the worst moment, which is when the plugin first turns to it."""

    started = False

    def _start(self):
        if not self.started:
            self.started = True
            for path in self.plugins.iterdir():
                path.unlink()

    async def await_start(self):
        self._start()

    async def register(self, resource, socket):
        self._start()
        self.finds_the_socket.set_result(socket.exists())


def test_the_socket_that_is_registered_has_not_been_deleted(rig):
    async def register():
        (kubelet := StartingKubelet(rig.dir)).plugins.mkdir()
        kubelet.finds_the_socket = asyncio.Future()
        endpoint = Endpoint("mps-agent.io/vgpu", None, kubelet)
        registering = asyncio.create_task(endpoint._register())
        try:
            return await kubelet.finds_the_socket
        finally:
            registering.cancel()
            await endpoint.close()

    assert asyncio.run(register())


def test_the_last_kubelets_dead_socket_is_not_taken_for_a_start(rig, monkeypatch):
    async def wait():
        (kubelet := calls.Kubelet(rig.dir)).plugins.mkdir()
        path = kubelet.plugins / "kubelet.sock"
        socket.create_server(str(path), family=socket.AF_UNIX).close()
        waiting = asyncio.create_task(kubelet.await_start())
        await asyncio.sleep(0)  # which lets it look once
        assert not waiting.done()
        path.unlink()
        with socket.create_server(str(path), family=socket.AF_UNIX):
            await asyncio.wait_for(waiting, 30)

    monkeypatch.setattr(calls, "DEADLINE", 600)
    asyncio.run(wait())
