import signal
from pathlib import Path

import pytest

distributed = pytest.importorskip("distributed", reason="the cluster extra is not installed")

COMMAND = ["compare", "s.toml", "--engine=native", "--no-report"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its worker starts in another folder, so it cannot read the command's files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("worker"))
        made = distributed.LocalCluster(
            host="127.0.0.1", n_workers=1, threads_per_worker=1, dashboard_address=None
        )
    with made:
        yield made


def test_compare_gives_the_local_numbers_and_the_workers_warnings(installed, cluster, csv_files):
    command = [*COMMAND, "--cc=loud.py,dcqcn+cassini", "--iterations=3"]
    done = installed.run(*command, "--cluster", cluster.scheduler_address, "--out=out")
    assert done.returncode == 0, done.stderr
    assert "100% odd" in done.stderr
    assert installed.run(*command, "--processes=1", "--out=local").returncode == 0
    assert csv_files("out") == csv_files("local")


def test_a_controllers_mistake_gives_its_line(installed, cluster):
    Path("wrong.py").write_text(
        Path("loud.py").read_text().replace("= 50", "= 1 / flow.now_us // 0")
    )
    done = installed.run(*COMMAND, "--cc=wrong.py", "--cluster", cluster.scheduler_address)
    assert done.returncode == 2
    assert "Error: wrong.py, line 9: ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_is_stopped_frees_its_worker(installed, cluster, wait_for, how):
    def has_begun():
        events = [event for topic in set(topics()) - before for _, event in topics()[topic]]
        return any(isinstance(event, tuple | list) and event[1] > 0 for event in events)

    with distributed.Client(cluster, set_as_default=False) as client:
        topics = client.get_events
        before = set(topics())
        endless = ["--cc=dcqcn", "--set=jobs.copies=1", "--iterations=1000000", "--exact"]
        process = installed.start(*COMMAND, *endless, "--cluster", cluster.scheduler_address)
        wait_for(has_begun)
        process.send_signal(how)
        done = installed.finish(process)
        assert "Traceback" not in done.stderr
        assert client.submit(abs, -1).result(timeout=120) == 1
    assert Path("results/s/iterations.csv").exists() == (how == signal.SIGINT)


@pytest.mark.usefixtures("needs_ns3")
def test_pcap_files_are_refused(installed, cluster):
    options = ["--pcap=switch0-switch1", "--no-report", "--cluster", cluster.scheduler_address]
    done = installed.run("replay", "s.toml", *options)
    assert done.returncode == 2
    assert "drop --cluster" in done.stderr
    assert not list(Path("results").iterdir())
