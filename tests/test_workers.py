import gc

import pytest

from bids_cad.execution.workers import WorkerPool


@pytest.mark.slow
def test_a_worker_collects_garbage_although_the_fork_server_does_not():
    with WorkerPool(1).kill_on_exit() as pool:
        assert pool.submit(gc.isenabled).result()
