"""Data and expert parallelism: one real writer process for each rank, and real agents."""

import numpy as np
import pytest

from moescope.exchange.folder import Folder
from tests.support.agent import eventually, matrix, running_agent
from tests.support.models import published
from tests.support.prometheus import prometheus, scrape_job
from tests.support.vllm import PENDING, rebalance
from tests.support.vllm_cluster import Cluster, Ranks

ODD_HALVES = ((5, 3), (10, 0), (0, 9), (13, 14), (2, 1))


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    """One agent for many engines, which the tests tell apart by their label."""
    folder = Folder(tmp_path_factory.mktemp("pod") / "exchange")
    with running_agent(folder, env={"XDG_STATE_HOME": str(folder.root.parent)}) as agent:
        yield folder, agent


@pytest.fixture
def run(pod, request):
    """Runs a cluster in that pod until its counts arrive. Returns the agent's values for this engine alone."""
    (folder, agent), engine = pod, request.node.name
    ranks = []

    def run(cluster, **variables):
        ranks.append(Ranks(cluster, [folder], MOESCOPE_ENGINE=engine, **variables))
        ranks[0].__enter__()
        eventually(lambda: agent.counts(engine=engine).tolist() == cluster.expected().tolist())
        return lambda name, **labels: [value for _, value in agent.series(name, engine=engine, **labels)]

    yield run
    for started in ranks:
        started.__exit__()


def in_force(folder):
    return {state.identity.rank: state.reports.steering.actions for state in published(folder)}


def by_device(counts, devices):
    return counts.reshape(len(counts), devices, -1).sum(axis=2)


@pytest.mark.parametrize(
    "cluster",
    [
        pytest.param(Cluster(), id="dispatched_after_routing"),
        pytest.param(Cluster(gathered=True), id="gathered_before_routing"),
        pytest.param(Cluster(tensor=2, gathered=True, graphs=True, expert_parallel=False), id="replicated_over_tp"),
        pytest.param(Cluster(tensor=2), id="sequence_shards"),
        pytest.param(Cluster(tensor=2, gathered=True, graphs=True), id="sequence_shards_gathered_and_padded"),
        pytest.param(Cluster(ODD_HALVES, 4, graphs=True, microbatches=True), id="microbatches_of_uneven_shards"),
        pytest.param(Cluster(ODD_HALVES, 4, graphs=True, microbatches=True, old=True), id="microbatches_in_0_30"),
        pytest.param(Cluster(((5,), (10,), (13,)), graphs=True, microbatches=True), id="microbatches_of_one_replica"),
        pytest.param(Cluster(tensor=2, kernel="monolithic", graphs=True), id="monolithic_kernel"),
        pytest.param(Cluster(kernel="both", graphs=True), id="router_and_monolithic_kernel_in_one_pass"),
    ],
)
def test_every_token_counts_once_and_padding_and_dummy_batches_never(run, cluster):
    values = run(cluster)

    assert values("moe_tokens_total") == [np.sum(cluster.steps)] * 2
    assert values("moe_coverage_ratio") == [1, 1]
    assert values("moe_nonfinite_ratio") == [0]
    eventually(lambda: values("moe_ranks") == [cluster.replicas * cluster.tensor])
    assert values("moe_partial_view") == [0]
    assert sum(values("moe_step_duration_seconds_count")) == np.count_nonzero(cluster.steps)
    assert bool(values("moe_device_elbi")) == (cluster.expert_parallel and cluster.replicas > 1)


def test_device_load_and_cross_device_share_follow_the_placement(run):
    cluster = Cluster(tensor=2)
    values = run(cluster)

    load = by_device(cluster.expected(), 4)
    assert values("moe_device_routes_total") == load.sum(axis=0).tolist()
    assert values("moe_device_elbi") == pytest.approx(1 - load.std(axis=1) / load.mean(axis=1), abs=1e-4)
    assert values("moe_balancedness") == pytest.approx([load.mean(axis=1).sum() / load.max(axis=1).sum()], abs=1e-4)
    local = 0
    for device, (replica, shard) in enumerate(np.ndindex(2, 2)):

        def rows(step, replica, shard=shard):
            size = -(-cluster.steps[step][replica] // 2)
            return slice(shard * size, (shard + 1) * size)

        local += by_device(cluster.expected(replicas=[replica], rows=rows), 4)[:, device].sum()
    assert values("moe_cross_device_ratio") == pytest.approx([1 - local / load.sum()], abs=1e-4)


def test_tokens_that_every_gpu_holds_have_no_cross_device_share(run):
    values = run(Cluster(steps=((5,), (9,)), tensor=2))

    assert len(values("moe_device_routes_total")) == 2
    assert values("moe_cross_device_ratio") == []


@pytest.mark.parametrize("old", [False, True])
def test_experts_keep_their_counts_when_the_balancer_moves_and_copies_them(run, pod, request, old):
    start = [[0, 1, 2, 3, 4, 5, 6, 7, 0, 1]] * 2
    moves = {0: start, 3: [[7, 6, 5, 4, 3, 2, 1, 0, 3, 3]] * 2, 4: [start[0][::-1], start[0]]}
    cluster = Cluster(moves=moves, old=old)
    values = run(cluster)

    load = np.zeros(2)
    for step in range(5):
        slots = np.array(moves[max(at for at in moves if at <= step)])
        for row, counts in zip(slots, cluster.expected(steps=[step]), strict=True):
            load += (counts / np.bincount(row))[row].reshape(2, -1).sum(axis=1)
    assert values("moe_device_routes_total") == pytest.approx(load)
    states = [state for state in published(pod[0]) if state.identity.engine == request.node.name]
    assert [state.placement.slots.tolist() for state in states] == [moves[4]] * 2


@pytest.mark.parametrize(
    ("cluster", "reason"),
    [
        pytest.param(Cluster(gathered=True), "routes the tokens of all", id="gathered"),
        pytest.param(
            Cluster(tensor=2, parallel={"distributed_executor_backend": "external_launcher"}), "launcher", id="launched"
        ),
    ],
)
def test_steering_is_refused_where_separate_schedulers_route_the_same_token(run, pod, request, cluster, reason):
    values = run(cluster, MOESCOPE_STEERING="1")

    answer = rebalance(pod[0], "--tau", 0.95, "--engine", request.node.name)
    assert answer.returncode == 2 and reason in answer.stderr
    assert set(values("moe_router_temperature")) <= {1}


def test_each_replica_switches_by_itself_and_an_idle_one_is_pending(folder):
    with running_agent(folder) as agent, Ranks(Cluster(((5, 3, 2),), busy=(0, 2)), [folder], MOESCOPE_STEERING="1"):
        eventually(lambda: agent.value("moe_ranks") == 3)
        assert rebalance(folder, "--tau", 0.95, "--wait", 1).returncode == PENDING
        eventually(lambda: in_force(folder) == {0: ("tau",), 1: (), 2: ("tau",)})


def test_a_replica_in_a_pod_without_rank_0_is_steered_by_its_own_agent(tmp_path):
    pods = [Folder(tmp_path / name) for name in "ab"]
    with running_agent(pods[1]) as agent, Ranks(Cluster(busy=(0, 1)), pods, MOESCOPE_STEERING="1"):
        eventually(lambda: agent.value("moe_partial_view") == 1 and published(pods[0]))
        assert rebalance(pods[1], "--tau", 0.95).returncode == 0
        assert (in_force(pods[0]), in_force(pods[1])) == ({0: ()}, {1: ("tau",)})
        assert rebalance(pods[1], "--reset").returncode == 0
        assert in_force(pods[1]) == {1: ()}


def test_an_engine_over_two_pods_shares_a_label_and_adds_up_in_prometheus(tmp_path):
    pods = [Folder(tmp_path / name) for name in "ab"]
    cluster = Cluster(tensor=2, parallel={"data_parallel_size_local": 1, "data_parallel_master_ip": "leader-0"})
    with running_agent(pods[0]) as first, running_agent(pods[1]) as second, Ranks(cluster, pods):
        for replica, agent in enumerate([first, second]):
            own = cluster.expected(replicas=[replica]).tolist()
            eventually(lambda agent=agent, own=own: agent.counts(engine="vllm@leader-0").tolist() == own)
            assert agent.value("moe_partial_view") == agent.value("moe_hook_up") == 1
            assert not agent.series("moe_device_elbi") and not agent.series("moe_balancedness")

        jobs = [
            scrape_job(f"{pod}{path}", agent.url, path, pod=pod)
            for pod, agent in zip("ab", [first, second], strict=True)
            for path in ("/metrics", "/metrics/experts")
        ]
        with prometheus(tmp_path, jobs) as query:
            eventually(lambda: query("sum(up)") == [({}, 4)])
            counts = matrix(query("sum by (engine, layer, expert) (moe_expert_routes_total)"))
            devices = query("sum by (engine, device) (moe_device_routes_total)")

    assert counts.tolist() == cluster.expected().tolist()
    load = [value for _, value in sorted(devices, key=lambda series: series[0]["device"])]
    assert load == by_device(cluster.expected(), 4).sum(axis=0).tolist()
