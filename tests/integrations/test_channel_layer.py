import asyncio
import subprocess

import pytest
from channels_redis.core import RedisChannelLayer
from redis import Redis
from redis.exceptions import ConnectionError as RedisIsAway

from django_flowq import Flow, signals
from django_flowq.integrations import channel_layer
from django_flowq.testing import drain
from tests.api import tasks
from tests.support.processes import find_free_port
from tests.support.waiting import wait_until

ENQUEUE_AND_FORK = """
import django, os
django.setup()
from tests.api import tasks
tasks.echo.enqueue()
django.db.connections.close_all()
os.wait() if os.fork() else tasks.echo.enqueue()
"""


def build_channel_layers(port):
    return {
        "live": {
            "BACKEND": "channels_redis.core.RedisChannelLayer",
            "CONFIG": {"hosts": [["127.0.0.1", port]]},
        }
    }


@pytest.fixture
def redis_port(tmp_path):
    port = find_free_port()

    def is_listening():
        try:
            return Redis("127.0.0.1", port, retry=None).ping()
        except RedisIsAway:
            return False

    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as redis:
        try:
            wait_until(is_listening)
            yield port
        finally:
            redis.kill()


@pytest.mark.once
@pytest.mark.needs("redis-server")
def test_worker_publishes_events_to_redis_groups(redis_port, start_worker):
    workflow = Flow("w").step("add", tasks.add.using(queue_name="söme queue").prepare(1, 2)).start()
    job_id = workflow.steps.get().job_id
    groups = [channel_layer.job_group(str(job_id).upper()), channel_layer.queue_group("söme queue")]
    groups.append(channel_layer.workflow_group(workflow.id))
    layer = RedisChannelLayer([("127.0.0.1", redis_port)])
    with asyncio.Runner() as loop:
        for number, group in enumerate(groups):
            loop.run(layer.group_add(group, f"listener{number}"))
        worker = start_worker(
            "--burst",
            wait=False,
            flowq={"CHANNEL_LAYER": "live"},
            CHANNEL_LAYERS=build_channel_layers(redis_port),
        )
        assert worker.wait() == 0
        received = [
            [loop.run(asyncio.wait_for(layer.receive(f"listener{number}"), 10)) for _ in range(count)]
            for number, count in enumerate((2, 2, 3))
        ]
        loop.run(layer.close_pools())
    assert received[0] == received[1] == received[2][:2]
    assert [message["event"] for message in received[2]] == [
        "job_started",
        "job_completed",
        "workflow_finished",
    ]
    assert (received[0][1]["type"], received[0][1]["data"]["result"]) == ("flowq.event", {"value": 3})


@pytest.mark.once
@pytest.mark.needs("redis-server")
def test_publish_after_fork_succeeds(redis_port, start_program):
    layer = RedisChannelLayer([("127.0.0.1", redis_port)])
    with asyncio.Runner() as loop:
        loop.run(layer.group_add(channel_layer.queue_group("default"), "listener"))
        script = start_program(
            "-c",
            ENQUEUE_AND_FORK,
            FLOWQ={"CHANNEL_LAYER": "live"},
            CHANNEL_LAYERS=build_channel_layers(redis_port),
        )
        assert script.wait() == 0, script.output
        received = [loop.run(asyncio.wait_for(layer.receive("listener"), 10)) for _ in range(2)]
        loop.run(layer.close_pools())
    assert len({message["data"]["id"] for message in received}) == 2


@pytest.mark.once
def test_publish_to_unreachable_layer_fails_no_job(transactional_db, settings, configure, caplog):
    assert not signals.job_progressed.receivers
    settings.CHANNEL_LAYERS = build_channel_layers(find_free_port())
    configure(CHANNEL_LAYER="live")
    tasks.echo.enqueue()
    assert [job.status for job in drain()] == ["completed"]
    wait_until(lambda: "events are dropped" in caplog.text)
