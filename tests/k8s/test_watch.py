"""The watch and the retries: on a real API server, and on a stand-in for one that misbehaves."""

import asyncio
import contextlib
import http.server
import json
import socket
import threading
from types import SimpleNamespace
from unittest.mock import Mock
from uuid import uuid4

import pytest

from mps_agent.k8s import api, pod_events, watch
from mps_agent.k8s.pod import Metadata
from mps_agent.linux import clock
from mps_agent.model.status import Violation
from mps_agent.node.service import Sweeper
from mps_agent.service.tasks import all_tasks
from mps_agent.tenancy import enforcement
from tests.testbed.cluster import plain_kubeconfig, tenant_pod
from tests.testbed.waiting import eventually


class CountingApi(api.Api):
    def __init__(self):
        super().__init__()
        self.lists, self.watches = 0, []

    async def list_all(self, *arguments, **query):
        self.lists += 1
        return await super().list_all(*arguments, **query)

    def watch(self, *arguments, **query):
        self.watches.append(kinds := [])
        for kind, pod in super().watch(*arguments, **query):
            kinds.append(kind)
            yield kind, pod


def watching(client, node, resync, scenario):
    """Run a blocking scenario beside a watch."""

    async def main():
        pods = watch.PodWatch(client, node, resync)
        pods.start(all_tasks.branch())
        await asyncio.to_thread(scenario, pods)

    asyncio.run(main())


def test_bookmarks_are_understood(cluster, monkeypatch, caplog):
    monkeypatch.setenv("KUBECONFIG", str(cluster.admin))
    client, node = CountingApi(), str(uuid4())

    def scenario(pods):
        pod = cluster.create(tenant_pod(spec={"nodeName": node}))

        def outlived_a_bookmark():
            # The server sends one two seconds before a watch ends, if any pod has changed.
            cluster.patch(pod, labels={"changed": uuid4().hex})
            return any("BOOKMARK" in kinds for kinds in client.watches[:-1])

        eventually(outlived_a_bookmark, pause=0.2)
        assert (list(pods.pods), pods.connected) == ([pod["metadata"]["uid"]], True)

    watching(client, node, 5, scenario)
    assert (client.lists, caplog.messages) == (1, [])


def test_silence_is_noticed_long_before_the_watch_would_end(cluster, link, monkeypatch, tmp_path):
    config = cluster.kubeconfig(tmp_path / "config", cluster.admin_token, link.port)
    monkeypatch.setenv("KUBECONFIG", str(config))
    monkeypatch.setattr(api, "MAX_SILENCE", 1)
    client, node = CountingApi(), str(uuid4())

    def scenario(pods):
        cluster.create(tenant_pod(spec={"nodeName": node}))
        eventually(lambda: pods.pods and client.watches)
        link.silence()
        cluster.create(tenant_pod(spec={"nodeName": node}))
        eventually(lambda: len(pods.pods) == 2)

    watching(client, node, 3000, scenario)


def test_silent_connections_cost_one_request_and_not_one_each(cluster, link, monkeypatch, tmp_path):
    config = cluster.kubeconfig(tmp_path / "config", cluster.admin_token, link.port)
    monkeypatch.setenv("KUBECONFIG", str(config))
    client = api.Api()

    def ask_twice_at_once():
        requests = [client._open("GET", "/readyz", {}, None, api.TIMEOUT) for _ in range(2)]
        with requests[0] as first, requests[1] as second:
            return first.data, second.data

    ask_twice_at_once()  # both connections then wait in the pool
    link.silence()
    with monkeypatch.context() as patch, pytest.raises(api.ApiError, match="timed out"):
        patch.setattr(api, "TIMEOUT", (5, 0.2))
        asyncio.run(client.get_pod("default", "absent"))
    assert ask_twice_at_once() == (b"ok", b"ok")


class Misbehaving(http.server.BaseHTTPRequestHandler):
    """It lists one pod that is full of nulls, and gives all else the server's `answer`."""

    def do_GET(self):
        nulls = {"containers": [{"env": None}], "initContainers": None, "securityContext": None}
        pod = {"metadata": {"uid": "u", "labels": None}, "spec": nulls, "status": None}
        listed = 200, {}, {"metadata": {"resourceVersion": "1"}, "items": [pod]}
        plain_list = "watch=true" not in self.path and "labelSelector" not in self.path
        self.reply(*(listed if plain_list else self.server.answer))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(*self.server.answer)

    def reply(self, status, headers, body):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() + b"\n" if body else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Misbehaving))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        config = plain_kubeconfig(tmp_path / "config", server.server_port)
        monkeypatch.setenv("KUBECONFIG", str(config))
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The first six pauses are recorded and skipped. The next is taken."""
    recorded, real = [], api.pause_after

    def record(error, failures):
        if len(recorded) == 6:
            return 60
        recorded.append(real(error, failures))
        return 0

    for module in (api, watch):
        monkeypatch.setattr(module, "pause_after", record)
    return recorded


IN_THE_STREAM = {"type": "ERROR", "object": {"code": 429, "details": {"retryAfterSeconds": 40}}}


@pytest.mark.parametrize("answer", [(429, {"Retry-After": "40"}, None), (200, {}, IN_THE_STREAM)])
def test_an_overloaded_server_gets_its_pause_and_no_new_list(server, pauses, answer):
    server.answer, client = answer, CountingApi()

    def scenario(pods):
        eventually(lambda: len(client.watches) == 7 and not pods.connected)
        assert list(pods.pods) == ["u"]

    watching(client, "n", 300, scenario)
    assert (client.lists, [40 <= pause <= 50 for pause in pauses]) == (1, [True] * 6)


@pytest.mark.parametrize("status", [200, 410, 429, 500])
def test_watches_that_end_at_once_back_off_though_lists_work(server, pauses, status):
    server.answer = status, {"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}, None
    watching(CountingApi(), "n", 300, lambda _: eventually(lambda: len(pauses) == 6))
    assert pauses == sorted(pauses)
    assert pauses[-1] >= 3.2


def test_events_keep_to_retry_after(server, pauses):
    server.answer = 429, {"Retry-After": "40"}, None

    async def main():
        pod_events.PodEvents(api.Api()).post(Metadata("p", "n", "u"), "Reason", "message")
        await asyncio.to_thread(eventually, lambda: len(pauses) == 6)

    asyncio.run(main())
    assert min(pauses) >= 40


def test_repeats_and_bursts_of_events_are_held_back_for_a_minute(server, monkeypatch):
    server.answer = 201, {}, {"metadata": {}}
    monkeypatch.setattr(clock, "source", lambda: 0)

    async def main():
        poster = pod_events.PodEvents(api.Api())

        def post(uid, reason="Reason", message="first"):
            return poster.post(Metadata("p", "n", uid), reason, message)

        messages = "first", "first", "second", "third", "fourth"
        assert [post("u", message=each) for each in messages] == [True, False, True, True, False]
        assert post("u", reason="Other")
        clock.source = lambda: 59
        assert sum(post(f"u{number}") for number in range(200)) == 96
        clock.source = lambda: 60
        assert [post(uid) for uid in ("u0", "u", *"abcd")] == [False, *[True] * 4, False]

    asyncio.run(main())


def test_an_eviction_keeps_to_retry_after(server, monkeypatch):
    server.answer, time = (429, {"Retry-After": "40"}, None), SimpleNamespace(now=0)
    violation = Violation("over_share", "It uses too much.", "n", "p", "u")
    group = Mock(
        status=Mock(violations=[violation]), desired=Mock(tenants=()), remarks=Mock(actions={})
    )
    settings = SimpleNamespace(violation_grace=0, on_violation="evict")
    client, asked_at = api.Api(), []
    call = client.call
    client.call = lambda *words, **body: asked_at.append(time.now) or call(*words, **body)

    async def tick(seconds):
        if len(asked_at) == 2:
            raise InterruptedError
        time.now = group.status.sampled_monotonic = time.now + seconds

    monkeypatch.setattr(clock, "source", lambda: time.now)
    monkeypatch.setattr(asyncio, "sleep", tick)
    with pytest.raises(InterruptedError):
        asyncio.run(enforcement.Evictor(group, Mock(fresh=True), settings).run(client))
    assert 40 <= asked_at[1] - asked_at[0] <= 51


def test_the_sweep_keeps_to_retry_after(server, tmp_path, monkeypatch):
    server.answer, client = (429, {"Retry-After": "40"}, None), CountingApi()
    for name in "abc":
        (tmp_path / "root" / name / "pipe").mkdir(parents=True)

    async def first_pause(seconds):
        raise InterruptedError(seconds)

    settings = SimpleNamespace(root=tmp_path / "root", sweep_interval=10, group_label="group")
    monkeypatch.setattr(asyncio, "sleep", first_pause)
    with pytest.raises(InterruptedError) as pause:
        asyncio.run(Sweeper(client, settings, "n").run())
    assert client.lists == 1
    assert pause.value.args[0] >= 40


def test_callers_that_give_up_do_not_pile_up_threads(tmp_path, monkeypatch):
    started, in_thread = [], api.in_thread
    monkeypatch.setattr(api, "in_thread", lambda work: started.append(work) or in_thread(work))
    monkeypatch.setattr(api, "TIMEOUT", (60, 60))

    async def main(client):
        for _ in range(2 * api.MAX_CALLS):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.get_pod("n", "p"), 0.005)

    with socket.create_server(("127.0.0.1", 0)) as deaf:
        config = plain_kubeconfig(tmp_path / "config", deaf.getsockname()[1])
        monkeypatch.setenv("KUBECONFIG", str(config))
        asyncio.run(main(api.Api()))
    assert 0 < len(started) <= api.MAX_CALLS


@pytest.mark.parametrize(
    ("error", "longest"),
    [(api.ApiError(""), 5), (api.ApiError("", 500), 30), (api.ApiError("", 429, 1e99), 375)],
)
def test_no_pause_is_endless(error, longest):
    assert longest / 2 <= api.pause_after(error, 10**6) <= longest
