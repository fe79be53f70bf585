from pathlib import Path

import pytest
import torch

# Five samples make uneven shards, and plain gradient descent shows any wrong weighting of them.
TEXT = [
    "task=text",
    "task.width=8",
    "task.context=8",
    "task.batch_size=5",
    "task.eval_windows=4",
    "steps=5",
    "optimizer=sgd",
    "optimizer.lr=0.5",
]


@pytest.mark.slow
def test_two_ranks_train_text_as_one_process_does(run, spawn, metrics, weights, tmp_path):
    run(*TEXT, to="alone")
    # With these, torchrun opens no socket, and the ranks listen on loopback only.
    launch = ["--nproc-per-node", "2", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-conf", "store_type=file", "--rdzv-endpoint", str(tmp_path / "meeting")]
    done = spawn(
        *["-m", "torch.distributed.run", *launch, "-m", "optzero.lab.run", *TEXT],
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    assert done.code == 0, done.err
    assert done.out.count("Finished 5 steps") == 1
    [folder] = Path("outputs").glob("*/*")
    assert "processes: 2" in metrics(folder)["machine"]
    torch.testing.assert_close(weights(folder), weights("alone"))
    shared, alone = (metrics(f)["history"][-1]["train_loss"] for f in (folder, "alone"))
    assert shared == pytest.approx(alone, rel=1e-5)
