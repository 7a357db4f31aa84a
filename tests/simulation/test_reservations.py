"""Reserved GPUs keep a large pod from starving."""


def test_a_large_pod_starts_within_about_one_lifetime_of_the_small_ones(cluster):
    lifetime = 300
    cluster.configure(reserve_after_seconds=10)
    cluster.add_nodes(4, gpus=8)
    small = cluster.run("small", 32, gpus=1, lifetime=lifetime)
    small.scale(36)
    # Until the small pods' own reservations have lapsed, and their ages are mixed.
    cluster.wait(lifetime)

    large = cluster.deploy("large", gpus=8)

    # The longest life is half as long again as the mean.
    cluster.wait_until_running(large, within=1.5 * lifetime + 60)
    assert cluster.evicted == []
