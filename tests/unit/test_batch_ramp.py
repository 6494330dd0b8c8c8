"""Batch-size ramp-up, against megatron-core's own calculator."""

import pytest

import harness
import skylift


@pytest.mark.slow
@pytest.mark.parametrize("ramp", [(2, 2, 25), (1, 7, 3), (4, 1, 64), (2, 3, 1)])
def test_each_step_has_megatrons_size(llama, chats, ramp):
    module = pytest.importorskip("megatron.core.num_microbatches_calculator")
    theirs, sizes = module.RampupBatchsizeNumMicroBatchesCalculator(8, 1, 1, False, 0, *ramp), []
    for _ in range(20):
        theirs.update(sum(sizes), True)
        sizes.append(theirs.get_current_global_batch_size())
    data = skylift.load_data(harness.settings(llama, chats, batch_size=8, batch_ramp=ramp, steps=20))
    assert [len(batch) for batch in data.remaining_batches(0)] == [len(data.next_batch()) for _ in range(20)] == sizes


def test_an_epoch_has_every_sample_once_and_a_resume_stays_on_the_ramp(llama, chats, tmp_path):
    options = {"batch_size": 6, "batch_ramp": (2, 2, 9), "optim__schedule": "constant"}
    data = skylift.load_data(harness.settings(llama, chats, **options))
    batches = list(data.remaining_batches(0))
    assert list(map(len, batches)) == [2, 2, 2, 4, 6, 6, 2]
    assert [harness.listed(x) for batch in batches for x in batch] == harness.epoch(llama, chats)
    lines = harness.train(llama, chats, tmp_path / "whole", steps=5, **options)
    assert harness.column(lines, "tokens") == [sum(len(x) for (x,) in batch) for batch in batches[:5]]
    for steps in (3, 5):
        harness.train(llama, chats, tmp_path / "parts", steps=steps, **options)
    harness.assert_same_run(tmp_path / "parts", tmp_path / "whole", 1e-6)


@pytest.mark.parametrize(
    ("ramp", "message"), [((2, 2), "three numbers"), ((1, 2, 9), "whole"), ((4, 1, 9), "must rise")]
)
def test_a_ramp_that_misses_the_batch_size_is_refused(ramp, message):
    with pytest.raises(skylift.SkyliftError, match=message):
        harness.settings("model", "data", batch_ramp=ramp)
